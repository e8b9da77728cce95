# Is the new release slower than the old one? The pools take turns on one GPU, and a regression fails the run.
vllm:
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
pools:
  old: {image: "vllm/vllm-openai:v0.32.0"}
  new: {image: "vllm/vllm-openai:v0.36.0"}
baseline: {target: old}
passWhen: AllTargets
load:
  stages:
    - {name: busy, rate: 5, duration: 1m}
