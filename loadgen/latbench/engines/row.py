"""The columns of the table of engines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Metrics:
    """What an engine exposes to Prometheus."""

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
    path: str = "/metrics"
    required_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By metric name, the labels of the series to read, where its other series mean something else."""
    copy_labels: frozenset[str] = frozenset()
    """Series that differ only in these labels are copies of one figure, so they are not added up."""
    late_counters: tuple[str, ...] = ()
    """The signals that appear only with their first event, which may come after the first request."""
    enabling_flag: str | None = None
    """The flag that turns /metrics on, where it is off by default."""


class Flags(NamedTuple):
    """The engine's flags that advice names. `Launch.tensor_parallel_flag` is the one for tensor parallelism."""

    batch_size: str
    """The most requests that run at once."""
    batch_tokens: str
    """The most prompt tokens in one step."""
    kv_cache: str
    """What gives the KV cache more room, as words for a message."""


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
    flags: Flags
    owned_by: tuple[str, ...] = ()
    """The values of `owned_by` in /v1/models that identify the engine."""
    image_word: str | None = None
    """A word in the names of the engine's images. It picks the advice where `owned_by` identifies no engine."""
    is_simulated: bool = False
    adapter_separator: str | None = None
    """Set where a request may name a listed LoRA adapter after the model and this text."""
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


def histogram(signal: str, *names: str) -> dict[str, list[str]]:
    """latbench reads only the sum and the count of a histogram."""
    return {f"{signal}_{part}": [f"{name}_{part}" for name in names] for part in ("sum", "count")}
