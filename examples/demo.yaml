# `make demo` runs this against three simulated servers. The GPU names and prices are made up.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: demo}
spec:
  targets:
    - {name: simulated, url: "http://127.0.0.1:8321"}
  workload: {promptTokens: 800, outputTokens: 50}
  load:
    warmup: 1s
    stages:
      - {name: single, concurrency: 1, duration: 3s}
      - {name: up, rate: 1, rampTo: 10, duration: 3s}
      - {name: sustained, rate: 10, duration: 4s}
  objectives:
    - {metric: ttft, percentile: 95, max: 300ms}
