# Which pool serves 200 requests/s within the objective at the lowest cost?
# `make demo` starts two simulators and runs this against them. The pools and their prices are made up.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: demo}
spec:
  targets:
    - {name: sim-small, url: "http://127.0.0.1:8001", price: {perGpuHour: 1.20, gpus: 1}}
    - {name: sim-large, url: "http://127.0.0.1:8002", price: {perGpuHour: 1.90, gpus: 1}}
  workload: {promptTokens: 100, outputTokens: 5}
  load:
    # These make the demo quick, and let it share a busy machine. For a real comparison, keep only `search: {}`.
    search: {tolerance: 0.4, timeLimit: 1m}
    warmup: 0s
    timingTolerance: {absolute: 2s}
  objectives:
    - {metric: ttft, percentile: 90, max: 500ms}
  demand: {rate: 200}
  currency: USD
  passWhen: AnyTarget
