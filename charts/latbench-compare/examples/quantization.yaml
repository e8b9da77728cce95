# One GPU type, with weights and the KV cache at different precisions. latbench measures speed, not answer quality.
vllm:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
pools:
  bf16: {}
  fp8:
    args: [--quantization=fp8]
  fp8-kv:
    args: [--quantization=fp8, --kv-cache-dtype=fp8]
