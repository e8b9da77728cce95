# Measures the two servers of simulated-servers.yaml side by side.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: two-pools}
spec:
  targets:
    - {name: a100, service: {name: a100}}
    - {name: h100, deployment: {name: h100}}
  workload: {promptTokens: 400, outputTokens: 20}
  load:
    workers: 2
    warmup: 2s
    stages:
      - {name: single, concurrency: 1, duration: 6s}
      - {name: steady, rate: 6, duration: 12s}
  objectives:
    - {metric: ttft, percentile: 95, max: 2s}
