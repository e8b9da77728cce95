# `make demo` runs this against a simulator, then against one of half the speed, and compares the two results.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: demo-gate}
spec:
  targets:
    - {name: sim-large, url: "http://127.0.0.1:8002"}
  workload: {promptTokens: 100, outputTokens: 6}
  load:
    # These make the demo quick, and let it share a busy machine. A real stage takes minutes.
    stages: [{name: steady, concurrency: 6, requests: 60}]
    warmup: 0s
    timingTolerance: {absolute: 2s}
  gate: {metrics: [ttft, tpot, e2e], percentiles: [50]}
