# A fifth of the users close the page before a long reply ends. The result says whether the server stopped for them.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: impatient-users}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}
  workload:
    outputTokens: 500
    giveUp: {share: 0.2, after: {distribution: Uniform, min: 500ms, max: 2s}}
  load:
    stages:
      - {concurrency: 16, requests: 100}
  objectives:
    - {metric: ttft, percentile: 95, max: 1s}
