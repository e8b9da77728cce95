# Larger batches raise throughput and slow each token. This finds which carries the most within the objectives.
vllm:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
pools:
  small:
    args: [--max-num-seqs=64, --max-num-batched-tokens=2048]
  large:
    args: [--max-num-seqs=512, --max-num-batched-tokens=16384]
