# Search: each query's 20 best hits are reranked, and the user waits for that.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: rerank}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: reranker}
  workload:
    api: Rerank
    batchSize: 20
    queryTokens: 12
    promptTokens: 160  # the query with one document
    extraBody: {top_n: 5}
  load:
    stages:
      - {rate: 3}
  objectives:
    - {metric: e2e, percentile: 95, max: 500ms}
