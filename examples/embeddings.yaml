# Indexing documents: which batch size embeds the most text a second, and what a million tokens cost.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: embeddings}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000", price: {perGpuHour: 0.8}}  # in a cluster: service: {name: bge}
  workload:
    api: Embeddings
    promptTokens: {distribution: LogNormal, mean: 200, stddev: 80, max: 500}  # of each input
  load:
    stages:
      - {concurrency: 8, sweep: {batchSize: [1, 8, 32]}}
