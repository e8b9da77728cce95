# GKE. List your pools with: kubectl get nodes -L cloud.google.com/gke-accelerator
# Add what you pay to each pool, as price: {perGpuHour: ...}. Without prices, pools are ranked by capacity.
pools:
  l4:
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-l4}
  a100:
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-a100-80gb}
  h100:
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h100-80gb}
