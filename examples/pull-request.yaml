# Is the change slower than main? Start `latbench simulate --port 8000` and `latbench simulate --port 8001 --slowdown 1.05`.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata:
  name: pull-request
spec:
  baseline: {target: main}
  targets:
    - {name: main, url: "http://127.0.0.1:8000"}
    - {name: change, url: "http://127.0.0.1:8001"}
  workload: {promptTokens: 800, outputTokens: 32}
  load:
    warmup: 2s
    stages:
      - {name: steady, rate: 5, duration: 20s}
