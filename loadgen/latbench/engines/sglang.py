"""SGLang's row."""

from latbench.engines.row import COMMON_START_FAILURES, Engine, Flags, Launch, Metrics, StartFailure, histogram


def _batch_defaults(memory_gib: float, _gpu_product: str) -> dict[str, int]:
    """As in SGLang 1.0's arg_groups/memory_hook.py. The batch size follows from the size of the KV cache."""
    tokens = next((tokens for below, tokens in ((20, 2048), (60, 4096), (160, 8192)) if memory_gib < below), 16384)
    return {"--chunked-prefill-size": tokens}


def _spellings(*names: str) -> list[str]:
    """Some scrapers and exporters replace the colon."""
    return [f"sglang{separator}{name}" for name in names for separator in ":_"]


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
    start_failures=(
        StartFailure(
            "memory",
            "leave no GPU memory for the KV cache|Not enough memory. Please try to increase",
            "the weights leave no room: use more GPUs or a smaller or quantized model, or raise --mem-fraction-static",
        ),
        StartFailure("memory", "memory capacity is unbalanced", "something else uses one of these GPUs; stop it"),
        StartFailure(
            "memory",
            "CUDA out of memory",
            "lower --mem-fraction-static or --chunked-prefill-size in args, or use more GPUs or a smaller model",
        ),
        StartFailure("context", "than the derived context_length", "lower --context-length in args, or leave it out"),
        *COMMON_START_FAILURES,
    ),
    min_driver=580,
)

SGLANG = Engine(
    name="SGLang",
    flags=Flags("--max-running-requests", "--chunked-prefill-size", "--mem-fraction-static, --kv-cache-dtype fp8_e4m3"),
    owned_by=("sglang",),
    image_word="sglang",
    adapter_separator=":",
    version_path="server_info",
    stream_options={"continuous_usage_stats": True},
    metrics=Metrics(
        names={
            "running": _spellings("num_running_reqs"),
            "waiting": _spellings("num_queue_reqs"),
            "kv_cache_usage": _spellings("token_usage"),
            "requests": _spellings("num_requests_total"),
            "prompt_tokens": _spellings("prompt_tokens_total"),
            "output_tokens": _spellings("generation_tokens_total"),
            "preemptions": _spellings("num_retracted_requests_total"),
            "cache_queries": _spellings("prompt_tokens_total"),
            "cache_hits": _spellings("cached_tokens_total"),
            **histogram("queue", *_spellings("queue_time_seconds")),
            **histogram("prefill", *_spellings("per_stage_req_latency_seconds")),
            # SGLang does not time a request's decoding. In a stream, it is the sum of the gaps between tokens.
            "decode_sum": _spellings("inter_token_latency_seconds_sum"),
            "decode_count": _spellings("request_time_per_output_token_seconds_count"),
            **histogram("ttft", *_spellings("time_to_first_token_seconds")),
            **histogram("itl", *_spellings("inter_token_latency_seconds")),
            **histogram("e2e", *_spellings("e2e_request_latency_seconds")),
        },
        labels=frozenset({"model_name", "engine_type", "dp_rank", "is_streaming", "cache_source", "priority", "stage"}),
        required_labels={
            **{name: {"is_streaming": "true"} for name in _spellings("request_time_per_output_token_seconds_count")},
            # With priority scheduling, each priority has a series beside that of the total.
            **{name: {"priority": ""} for name in _spellings("num_running_reqs", "num_queue_reqs")},
            **{
                f"{name}_{part}": {"stage": "prefill_forward"}
                for name in _spellings("per_stage_req_latency_seconds")
                for part in ("sum", "count")
            },
        },
        # Each GPU has a scheduler, and those of one copy of the model all handle the same requests.
        copy_labels=frozenset({"tp_rank", "pp_rank", "moe_ep_rank"}),
        late_counters=("preemptions", "cache_hits", "itl_sum", "itl_count", "decode_sum", "decode_count"),
        enabling_flag="--enable-metrics",
    ),
    batch_defaults=_batch_defaults,
    launch=SGLANG_LAUNCH,
)
