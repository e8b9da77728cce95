# AKS. Use your node pools' names, from: kubectl get nodes -L kubernetes.azure.com/agentpool
# Add what you pay to each pool, as price: {perGpuHour: ...}. Without prices, pools are ranked by capacity.
server:
  tolerations:
    - {key: sku, value: gpu, effect: NoSchedule}
    - {key: kubernetes.azure.com/scalesetpriority, value: spot, effect: NoSchedule}
pools:
  a100:
    nodeSelector: {kubernetes.azure.com/agentpool: a100}
  h100:
    nodeSelector: {kubernetes.azure.com/agentpool: h100}
