# Two releases of vLLM on one GPU type.
vllm:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
pools:
  old: {image: "vllm/vllm-openai:v0.32.0"}
  new: {image: "vllm/vllm-openai:v0.36.0"}
