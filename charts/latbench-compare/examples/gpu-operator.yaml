# Any cluster with the NVIDIA GPU Operator. List your pools with: kubectl get nodes -L nvidia.com/gpu.product
# Add what you pay to each pool, as price: {perGpuHour: ...}. Without prices, pools are ranked by capacity.
pools:
  a100:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
  h100:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
