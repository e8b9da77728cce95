# EKS with Karpenter, which starts each node on demand if a NodePool allows its GPU.
# Add what you pay to each pool, as price: {perGpuHour: ...}. Without prices, pools are ranked by capacity.
vllm:
  schedulingTimeout: 20m
pools:
  l4:
    nodeSelector: {karpenter.k8s.aws/instance-gpu-name: l4}
  a10g:
    nodeSelector: {karpenter.k8s.aws/instance-gpu-name: a10g}
  l40s:
    nodeSelector: {karpenter.k8s.aws/instance-gpu-name: l40s}
