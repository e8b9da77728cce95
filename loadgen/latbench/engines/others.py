"""The rows of the engines that latbench measures but does not start."""

from latbench.engines.row import Engine, Flags, Metrics, histogram

LLAMA_CPP = Engine(
    name="llama.cpp",
    flags=Flags("--parallel", "--batch-size", "--ctx-size"),
    image_word="llama.cpp",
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

TENSORRT_LLM = Engine(
    name="TensorRT-LLM",
    flags=Flags("--max_batch_size", "--max_num_tokens", "--kv_cache_free_gpu_memory_fraction"),
    owned_by=("tensorrt_llm",),
    image_word="tensorrt-llm",
    stream_options={"continuous_usage_stats": True},
    metrics=Metrics(
        names={
            "running": ["trtllm_num_requests_running"],
            "waiting": ["trtllm_num_requests_waiting"],
            "kv_cache_usage": ["trtllm_kv_cache_utilization"],
            "requests": ["trtllm_request_success_total"],
            "prompt_tokens": ["trtllm_prompt_tokens_total"],
            "output_tokens": ["trtllm_generation_tokens_total"],
            "cache_queries": ["trtllm_prompt_tokens_total"],
            "cache_hits": ["trtllm_prompt_cached_tokens_total"],
            "drafted": ["trtllm_spec_decode_num_draft_tokens_total"],
            "accepted": ["trtllm_spec_decode_num_accepted_tokens_total"],
            **histogram("queue", "trtllm_request_queue_time_seconds"),
            **histogram("prefill", "trtllm_request_prefill_time_seconds"),
            **histogram("decode", "trtllm_request_decode_time_seconds"),
            **histogram("ttft", "trtllm_time_to_first_token_seconds"),
            **histogram("e2e", "trtllm_e2e_request_latency_seconds"),
        },
        labels=frozenset({"model_name", "engine_type", "finished_reason", "dp_rank", "pid"}),
        path="/prometheus/metrics",
        enabling_flag="return_perf_metrics: true",
    ),
)

# TGI puts the model's name in `owned_by`.
TGI = Engine(
    name="TGI",
    flags=Flags("--max-batch-size", "--max-batch-prefill-tokens", "--cuda-memory-fraction"),
    image_word="text-generation-inference",
    metrics=Metrics(
        names={
            "running": ["tgi_batch_current_size"],
            "waiting": ["tgi_queue_size"],
            "requests": ["tgi_request_success"],
            "prompt_tokens": ["tgi_request_input_length_sum"],
            "output_tokens": ["tgi_request_generated_tokens_sum"],
            **histogram("queue", "tgi_request_queue_duration"),
            **histogram("e2e", "tgi_request_duration"),
        },
    ),
)
