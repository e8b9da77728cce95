# The most that a server can put out: more and more requests in flight, until tokens a second stop rising.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: saturation}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: qwen}
  workload: {promptTokens: 512, outputTokens: 128}
  load:
    warmup: 20s
    timeout: 5m
    stages:
      - sweep: {concurrency: [8, 32, 128, 256]}
        duration: 1m
        judge: false
