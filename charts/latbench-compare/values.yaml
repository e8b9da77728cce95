# The model that every pool serves. Unused where a pool is copied, as with fromDeployment.
model: Qwen/Qwen3-4B

# Settings that all pools share: any field of a managed server, such as gpus, huggingFaceToken or modelCache.
server: {}

# Settings for the pools of one engine, such as image. They override those of server.
# The lists args, env and tolerations are joined.
vllm: {}
sglang: {}

# The pools to compare, by name. A pool is one type of GPU or one server configuration.
# Each takes an engine (vllm, the default, or sglang), a price and any field of a managed server.
# Its args follow the shared ones.
# The files in examples/ show the labels of each platform.
pools: {}
#  h100:
#    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
#    price: {perGpuHour: YOUR_PRICE}
#    tune: {} # Compares the pool at its best settings, and not at the server's defaults.

# More targets, written as in a LatencyBenchmark, such as a hosted API with its price per token.
targets: []

# These, and any other field of a LatencyBenchmark's spec, are passed on as they are.
# The default objectives are these. For Embeddings and Rerank the default is a p95 e2e of 500ms.
# objectives:
#   - {metric: ttft, percentile: 95, max: 500ms}
#   - {metric: tpot, percentile: 95, max: 50ms}
workload: {}
load: {} # Without stages or replay, each pool's capacity is searched for.
demand: {} # Such as {rate: 40}: ranks the pools by the monthly cost of 40 requests/s.
passWhen: AnyTarget

# Raise it to compare again with unchanged values. Earlier results are kept.
run: 1

# Such as {cron: "0 2 * * *", timeZone: Europe/Berlin}: runs on that schedule, and not once now.
schedule: {}

# Lets the Prometheus Operator scrape the pools' servers. kube-prometheus-stack wants labels: {release: ITS_NAME}.
podMonitor:
  enabled: false
  interval: 5s
  labels: {}
