"""What latbench knows about each inference engine. To measure another engine, add a row to ENGINES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Metrics:
    """What an engine exposes at /metrics."""

    names: Mapping[str, list[str]] = field(default_factory=dict)
    """The engine's metric names by signal, which is latbench's own name for a figure.

    The engine lacks each signal that is not listed. Where it exposes several of a signal's names, the first is read.
    """
    labels: frozenset[str] = frozenset()
    """The labels that tell the engine's own series apart, as opposed to those that Prometheus adds."""
    cache_config: str | None = None
    """The metric whose labels hold the settings of the KV cache."""
    cache_labels: tuple[str, ...] = ()
    """The labels of that metric which a result keeps."""
    enabling_flag: str | None = None
    """The flag that turns /metrics on, where it is off by default."""


class StartFailure(NamedTuple):
    """A known cause for which a server does not start."""

    kind: Literal["memory", "kv cache", "context", "argument", "model", "driver"]
    pattern: str
    """A regular expression that is searched for in the errors of the server's log."""
    advice: str


DRIVER_ADVICE = "upgrade the nodes' driver, or set image to a build for an older CUDA"
COMMON_START_FAILURES = (
    # What PyTorch, argparse and Hugging Face's libraries say, whichever engine uses them.
    StartFailure("memory", "(?i)out of memory", "use more GPUs, a smaller or quantized model, or a smaller batch"),
    StartFailure("argument", r": error: |^error: argument", "correct args; flags differ between versions of the image"),
    StartFailure(
        "model",
        "gated repo",
        "accept the model's licence on Hugging Face, and set huggingFaceToken to a token of that account",
    ),
    StartFailure(
        "model",
        "not a valid model identifier|Repository Not Found|Invalid repository ID|Repo id must",
        "check the spelling of model; a private model needs huggingFaceToken, and a path needs a volume",
    ),
    StartFailure(
        "model",
        "couldn't connect to|LocalEntryNotFoundError",
        "check the spelling of model, and let the pod reach Hugging Face or put the model in modelCache",
    ),
    StartFailure(
        "driver",
        "driver on your system is too old|driver version is insufficient|unsatisfied condition: cuda"
        "|unsupported display driver",
        DRIVER_ADVICE,
    ),
)


@dataclass(frozen=True)
class Launch:
    """How the operator starts an engine as a managed server."""

    name: str
    """The target's field for this engine, and the name of the server's container."""
    image: str
    command: tuple[str, ...]
    """The model is the command's first argument."""
    module_prefix: str
    """How the modules begin that start the server with `python -m`."""
    health_path: str
    parallel_flags: Mapping[str, tuple[str, ...]]
    """The spellings of the flag for each kind of parallelism. The first is the one that latbench writes."""
    config_flag: str
    """The flag that names a file of further settings."""
    vendor_images: Mapping[str, str] = field(default_factory=dict)
    """The image for GPUs that are not NVIDIA's, by the domain of their resource."""
    args: tuple[str, ...] = ()
    """What follows the model, so that the server listens on port 8000 of every address and exposes its metrics."""
    probe_env: Mapping[str, str] = field(default_factory=dict)
    """The variables that keep a request to `health_path` from putting load on the server."""
    data_within_tensor_flag: str | None = None
    """The flag with which the data parallel groups divide the tensor parallel GPUs, and take none of their own."""
    start_failures: tuple[StartFailure, ...] = COMMON_START_FAILURES
    """The first that matches names the cause."""
    min_driver: int | None = None
    """The major version of NVIDIA's driver that `image` needs."""
    compatibility_variable: str | None = None
    """The variable with which the image runs on an older driver, by CUDA's forward compatibility."""

    @property
    def container(self) -> str:
        return self.name

    @property
    def tensor_parallel_flag(self) -> str:
        return self.parallel_flags["tensor"][0]


@dataclass(frozen=True)
class Engine:
    name: str
    """As results store it, in `setup.server`."""
    owned_by: tuple[str, ...] = ()
    """The values of `owned_by` in /v1/models that identify the engine."""
    version_path: str = "version"
    version_key: str = "version"
    tokenize_path: str = "tokenize"
    tokenize_text_key: str | None = None
    """Set where the tokenize endpoint takes plain text under this key, and not a model with a prompt or messages."""
    stream_options: Mapping[str, bool] = field(default_factory=dict)
    """What the engine accepts in `stream_options` beyond OpenAI's `include_usage`."""
    metrics: Metrics = Metrics()
    batch_defaults: Callable[[float, str], dict[str, int]] | None = None
    """Gives the default of each flag that limits a batch, from a GPU's memory in GiB and its product name."""
    launch: Launch | None = None
    """None where the operator cannot start the engine."""


def _histogram(signal: str, *names: str) -> dict[str, list[str]]:
    """latbench reads only the sum and the count of a histogram."""
    return {f"{signal}_{part}": [f"{name}_{part}" for name in names] for part in ("sum", "count")}


def _vllm_batch_defaults(memory_gib: float, gpu_product: str) -> dict[str, int]:
    """As in vLLM 0.36's engine/arg_utils.py."""
    product = gpu_product.lower()
    is_large = memory_gib >= 70 and "a100" not in product and "gb10" not in product
    if memory_gib >= 160:
        tokens = 16384
    elif is_large:
        tokens = 8192
    else:
        tokens = 2048
    return {"--max-num-seqs": 1024 if is_large else 256, "--max-num-batched-tokens": tokens}


VLLM_LAUNCH = Launch(
    name="vllm",
    image="vllm/vllm-openai:v0.36.0",
    vendor_images={"amd.com": "vllm/vllm-openai-rocm:v0.36.0"},
    command=("vllm", "serve"),
    module_prefix="vllm.entrypoints.",
    health_path="/health",
    parallel_flags={
        "tensor": ("--tensor-parallel-size", "-tp"),
        "pipeline": ("--pipeline-parallel-size", "-pp"),
        "context": ("--prefill-context-parallel-size", "-pcp"),
        "data": ("--data-parallel-size", "-dp"),
        "local data": ("--data-parallel-size-local", "-dpl"),
    },
    config_flag="--config",
    start_failures=(
        StartFailure(
            "kv cache",
            "larger than the available KV cache memory",
            "lower --max-model-len in args, raise --gpu-memory-utilization, or use more GPUs",
        ),
        StartFailure(
            "memory",
            "No available memory for the cache blocks",
            "the weights leave no room: use more GPUs or a smaller or quantized model,"
            " or raise --gpu-memory-utilization",
        ),
        StartFailure(
            "memory",
            "Free memory on device .* is less than",
            "something else uses this GPU; stop it, or lower --gpu-memory-utilization in args",
        ),
        StartFailure("context", "than the derived max_model_len", "lower --max-model-len in args, or leave it out"),
        StartFailure("argument", "must be divisible by tensor.parallel.size", "set gpus to a number that divides it"),
        *COMMON_START_FAILURES,
    ),
    min_driver=580,
    compatibility_variable="VLLM_ENABLE_CUDA_COMPATIBILITY",
)

VLLM = Engine(
    name="vLLM",
    owned_by=("vllm", "vllm-frontend-rs"),
    stream_options={"continuous_usage_stats": True},
    metrics=Metrics(
        # Some releases expose a figure under its new and its old name at once, so the new name comes first.
        names={
            "running": ["vllm:num_requests_running"],
            "waiting": ["vllm:num_requests_waiting"],
            "kv_cache_usage": ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
            "requests": ["vllm:request_success_total"],
            "prompt_tokens": ["vllm:prompt_tokens_total"],
            "output_tokens": ["vllm:generation_tokens_total"],
            "preemptions": ["vllm:num_preemptions_total"],
            "cache_queries": ["vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"],
            "cache_hits": ["vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"],
            "drafted": ["vllm:spec_decode_num_draft_tokens_total"],
            "accepted": ["vllm:spec_decode_num_accepted_tokens_total"],
            **_histogram("queue", "vllm:request_queue_time_seconds"),
            **_histogram("prefill", "vllm:request_prefill_time_seconds"),
            **_histogram("decode", "vllm:request_decode_time_seconds"),
            **_histogram("ttft", "vllm:time_to_first_token_seconds"),
            **_histogram("itl", "vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
            **_histogram("e2e", "vllm:e2e_request_latency_seconds"),
        },
        labels=frozenset({"engine", "model_name", "finished_reason"}),
        cache_config="vllm:cache_config_info",
        cache_labels=("block_size", "cache_dtype", "enable_prefix_caching", "gpu_memory_utilization", "num_gpu_blocks"),
    ),
    batch_defaults=_vllm_batch_defaults,
    launch=VLLM_LAUNCH,
)

# The flags that advice names. They are vLLM's, whichever engine was measured.
BATCH_SIZE_FLAG = "--max-num-seqs"
PREFILL_LIMIT_FLAG = "--max-num-batched-tokens"
BATCH_LIMIT_FLAGS = f"{BATCH_SIZE_FLAG}, {PREFILL_LIMIT_FLAG}"
KV_CACHE_FLAGS = "--gpu-memory-utilization, --kv-cache-dtype fp8"
GPU_DEPENDENT_CACHE_SETTINGS = frozenset({"num_gpu_blocks"})
"""The cache labels that follow from the GPU, and so are no difference in how targets were set up."""

LLAMA_CPP = Engine(
    name="llama.cpp",
    owned_by=("llamacpp",),
    version_path="props",
    version_key="build_info",
    tokenize_text_key="content",
    metrics=Metrics(
        names={
            "running": ["llamacpp:requests_processing"],
            "waiting": ["llamacpp:requests_deferred"],
            "kv_cache_usage": ["llamacpp:kv_cache_usage_ratio"],
            "prompt_tokens": ["llamacpp:prompt_tokens_total"],
            "output_tokens": ["llamacpp:tokens_predicted_total"],
            "generating_s": ["llamacpp:tokens_predicted_seconds_total"],
        },
        enabling_flag="--metrics",
    ),
)

SGLANG_LAUNCH = Launch(
    name="sglang",
    image="lmsysorg/sglang:v1.0.1",
    command=("sglang", "serve"),
    module_prefix="sglang.launch_server",
    health_path="/health",
    parallel_flags={
        "tensor": ("--tp-size", "--tensor-parallel-size", "--tp"),
        "pipeline": ("--pp-size", "--pipeline-parallel-size", "--pp"),
        "data": ("--dp-size", "--data-parallel-size", "--dp"),
    },
    config_flag="--config",
    args=("--host=0.0.0.0", "--port=8000", "--enable-metrics"),
    probe_env={"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "false"},
    data_within_tensor_flag="--enable-dp-attention",
)

SGLANG = Engine(
    name="SGLang",
    metrics=Metrics(
        # Some scrapers and exporters replace the colon.
        names={
            "running": ["sglang:num_running_reqs", "sglang_num_running_reqs"],
            "waiting": ["sglang:num_queue_reqs", "sglang_num_queue_reqs"],
            "requests": ["sglang:num_requests_total", "sglang_num_requests_total"],
            "prompt_tokens": ["sglang:prompt_tokens_total", "sglang_prompt_tokens_total"],
            "output_tokens": ["sglang:generation_tokens_total", "sglang_generation_tokens_total"],
        },
        labels=frozenset({"model_name", "engine_type", "dp_rank", "tp_rank", "pp_rank", "moe_ep_rank", "is_streaming"}),
        enabling_flag="--enable-metrics",
    ),
    launch=SGLANG_LAUNCH,
)

TGI = Engine(
    name="TGI",
    metrics=Metrics(
        names={
            "running": ["tgi_batch_current_size"],
            "waiting": ["tgi_queue_size"],
            "requests": ["tgi_request_success"],
            "prompt_tokens": ["tgi_request_input_length_sum"],
            "output_tokens": ["tgi_request_generated_tokens_sum"],
        },
    ),
)

# The simulator exposes vLLM's metrics, which vLLM's row already lists.
SIMULATOR = Engine(name="simulator", owned_by=("latbench-simulator",), stream_options=VLLM.stream_options)

ENGINES = (VLLM, LLAMA_CPP, SGLANG, TGI, SIMULATOR)

LAUNCHES = {engine.launch.name: engine.launch for engine in ENGINES if engine.launch}
"""The engines that the operator can start, by the target's field for each."""

UNIDENTIFIED = Engine(name="unidentified")
"""What latbench assumes of a server that no row's `owned_by` identifies. Results store no name for it."""


def engine_owning(owned_by: object) -> Engine | None:
    """The engine that puts this `owned_by` in its list of models."""
    return next((engine for engine in ENGINES if owned_by in engine.owned_by), None)


def batch_defaults(server_and_image: str, memory_gib: float, gpu_product: str) -> dict[str, int]:
    """The batch limits, by flag, that the engine named in the text chooses on this GPU. Empty if they are unknown."""
    for engine in ENGINES:
        if engine.batch_defaults and engine.name.lower() in server_and_image.lower():
            return engine.batch_defaults(memory_gib, gpu_product)
    return {}


def metric_names_by_signal() -> dict[str, list[str]]:
    """The names that any engine has for each signal."""
    names_by_signal: dict[str, list[str]] = {}
    for engine in ENGINES:
        for signal, names in engine.metrics.names.items():
            names_by_signal.setdefault(signal, []).extend(names)
    return names_by_signal


def engines_with_metrics() -> str:
    """The engines whose metrics latbench reads, as words for a message."""
    *others, last = [engine.name for engine in ENGINES if engine.metrics.names]
    return f"{', '.join(others)} or {last}"


def enable_metrics_advice() -> str:
    """How to turn /metrics on, as words for a message."""
    flags = [f"{engine.metrics.enabling_flag} to {engine.name}" for engine in ENGINES if engine.metrics.enabling_flag]
    return f"pass {' or '.join(flags)}"
