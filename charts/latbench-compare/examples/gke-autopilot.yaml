# GKE Autopilot, which starts a node for each server.
# Add what you pay to each pool, as price: {perGpuHour: ...}. Without prices, pools are ranked by capacity.
server:
  schedulingTimeout: 20m
# A server's container is named after its engine.
vllm:
  podTemplate:
    spec:
      containers:
        - name: vllm
          # Autopilot sizes the node from the requests, and evicts a pod that writes more than it asked for.
          # One GPU needs 6 CPUs. The disk must hold the model.
          resources: &resources {requests: {cpu: "6", ephemeral-storage: 40Gi}}
sglang:
  podTemplate: {spec: {containers: [{name: sglang, resources: *resources}]}}
pools:
  l4:
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-l4}
  a100:
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-a100-80gb}
  h100:
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h100-80gb}
# Where Autopilot does not let pods burst, a request is also a limit.
podTemplate:
  spec:
    containers:
      - {name: worker, resources: {requests: {cpu: "1", memory: 1Gi}}}
      - {name: coordinator, resources: {requests: {cpu: "1", memory: 2Gi}}}
