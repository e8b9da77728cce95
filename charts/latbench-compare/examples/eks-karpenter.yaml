# EKS with Karpenter, which starts each node on demand if a NodePool allows its GPU.
# Add what you pay to each pool, as price: {perGpuHour: ...}. Without prices, pools are ranked by capacity.
#
# Karpenter's default disk of 20 GiB cannot hold vLLM's image. Give the pool's EC2NodeClass a larger one:
#   blockDeviceMappings: [{deviceName: /dev/xvda, ebs: {volumeSize: 100Gi, volumeType: gp3}}]
# With Bottlerocket, the device is /dev/xvdb.
server:
  schedulingTimeout: 20m
# A server's container is named after its engine.
vllm:
  podTemplate:
    spec:
      containers:
        - name: vllm
          # One GPU needs 6 CPUs, which rules out an xlarge. The disk must hold the image and the model.
          resources: &resources {requests: {cpu: "6", ephemeral-storage: 50Gi}}
sglang:
  podTemplate: {spec: {containers: [{name: sglang, resources: *resources}]}}
pools:
  l4:
    nodeSelector: {karpenter.k8s.aws/instance-gpu-name: l4}
  a10g:
    nodeSelector: {karpenter.k8s.aws/instance-gpu-name: a10g}
  l40s:
    nodeSelector: {karpenter.k8s.aws/instance-gpu-name: l40s}
