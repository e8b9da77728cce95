"""vLLM's row."""

from latbench.engines.row import COMMON_START_FAILURES, Engine, Flags, Launch, Metrics, StartFailure, histogram


def _batch_defaults(memory_gib: float, gpu_product: str) -> dict[str, int]:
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
    flags=Flags("--max-num-seqs", "--max-num-batched-tokens", "--gpu-memory-utilization, --kv-cache-dtype fp8"),
    image_word="vllm",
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
            **histogram("queue", "vllm:request_queue_time_seconds"),
            **histogram("prefill", "vllm:request_prefill_time_seconds"),
            **histogram("decode", "vllm:request_decode_time_seconds"),
            **histogram("ttft", "vllm:time_to_first_token_seconds"),
            **histogram("itl", "vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
            **histogram("e2e", "vllm:e2e_request_latency_seconds"),
        },
        labels=frozenset({"engine", "model_name", "finished_reason"}),
        cache_config="vllm:cache_config_info",
        cache_labels=("block_size", "cache_dtype", "enable_prefix_caching", "gpu_memory_utilization", "num_gpu_blocks"),
    ),
    batch_defaults=_batch_defaults,
    launch=VLLM_LAUNCH,
)

GPU_DEPENDENT_CACHE_SETTINGS = frozenset({"num_gpu_blocks"})
"""The cache labels that follow from the GPU, and so are no difference in how targets were set up."""
