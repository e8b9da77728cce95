# vLLM and SGLang on one GPU type. With one GPU in the pool, they take turns.
server:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
# Each engine has its own names for the context length and the largest batch.
pools:
  vllm:
    args: [--max-model-len=8192, --max-num-seqs=256]
  sglang:
    engine: sglang
    args: [--context-length=8192, --max-running-requests=256]
