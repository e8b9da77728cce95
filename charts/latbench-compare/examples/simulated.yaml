# For `make cluster`: simulated servers stand in for vLLM on its two pools. The speeds and prices are made up.
vllm:
  image: latbench:dev
  podTemplate:
    spec:
      containers:
        - name: vllm
          # The shell leaves vLLM's arguments unused.
          command: [sh, -c, exec latbench simulate --host=0.0.0.0 $SIMULATOR, --]
          resources: {requests: {cpu: 100m, memory: 128Mi, ephemeral-storage: 10Mi}}
  env:
    - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
    - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
pools:
  # Each step takes the same time whatever its batch, so a pool serves 2 or 4 requests at once and queues the rest.
  a100:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
    env: [{name: SIMULATOR, value: --step-ms=100 --sequence-ms=0 --prefill-token-ms=0 --max-num-seqs=2}]
    price: {perGpuHour: 1}
  h100:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    env: [{name: SIMULATOR, value: --step-ms=100 --sequence-ms=0 --prefill-token-ms=0 --max-num-seqs=4}]
    price: {perGpuHour: 1.1}
workload: {promptTokens: 50, outputTokens: 5}
objectives: [{metric: ttft, percentile: 90, max: 270ms}]
load:
  warmup: 1s
  search: {tolerance: 0.1, timeLimit: 20m}
