# A short run to repeat against `latbench simulate --port 8000 --slowdown 10`, and to judge with `latbench compare`.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata:
  name: repeat
spec:
  targets:
    - {name: simulator, url: "http://127.0.0.1:8000"}
  workload: {promptTokens: 100, outputTokens: 10}
  load:
    warmup: 2s
    stages:
      - {name: steady, rate: 4, duration: 20s}
  objectives:
    - {metric: ttft, percentile: 95, max: 5s}
