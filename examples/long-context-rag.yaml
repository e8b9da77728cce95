# Retrieval-augmented answers: how TTFT grows with the retrieved context, after a cached system prompt.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: long-context-rag}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: qwen}
  workload:
    outputTokens: {distribution: Normal, mean: 200, stddev: 50, min: 20, max: 400}
    sharedPrefix: {tokens: 1024}
  load:
    stages:
      - sweep: {promptTokens: [2000, 8000, 16000, 30000]}
        concurrency: 2
        requests: 60
  objectives:
    - {metric: ttft, percentile: 95, max: 5s}
