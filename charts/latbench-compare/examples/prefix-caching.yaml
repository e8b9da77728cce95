# What the prefix cache is worth when prompts share one of eight long system prompts.
vllm:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
workload:
  promptTokens: 2400
  sharedPrefix: {tokens: 2000, groups: 8}
pools:
  cached:
    args: [--enable-prefix-caching]
  uncached:
    args: [--no-enable-prefix-caching]
