# A vision model: how the size of a picture changes TTFT, and how many tokens it costs.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: images}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: qwen-vl}
  workload:
    promptTokens: 100
    outputTokens: 50
    images: {count: 1}
  load:
    stages:
      - {concurrency: 4, sweep: {imageSize: [256, 1024, 2048]}}
