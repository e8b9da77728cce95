# Which pool serves 100 requests/s within the objectives at the lowest cost?
# `make demo` starts three simulators and runs this against them. The pools and their prices are made up.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: demo}
spec:
  targets:
    - {name: sim-small, url: "http://127.0.0.1:8001", price: {perGpuHour: 1.10, gpus: 1}}
    - {name: sim-medium, url: "http://127.0.0.1:8002", price: {perGpuHour: 1.45, gpus: 1}}
    - {name: sim-large, url: "http://127.0.0.1:8003", price: {perGpuHour: 3.40, gpus: 1}}
  workload: {promptTokens: 200, outputTokens: 16}
  load:
    # Seconds, so that the demo is quick. A real comparison takes minutes a stage, or `search: {}` in their place.
    warmup: 500ms
    stages:
      - {sweep: {rate: [16, 26, 36]}, duration: 2s, arrivals: Constant}
  objectives:
    - {metric: ttft, percentile: 90, max: 250ms}
    - {metric: e2e, percentile: 90, max: 750ms}
  demand: {rate: 100}
  passWhen: AnyTarget
