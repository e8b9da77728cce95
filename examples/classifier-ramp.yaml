# A classifier whose traffic rises from 1 to 7 requests a second and falls back. A reply after 8 s has failed.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: classifier-ramp}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: qwen}
  workload:
    promptTokens: {distribution: LogNormal, mean: 600, stddev: 200, max: 1500}
    outputTokens: 5
    sharedPrefix: {tokens: 256}  # the instructions
  load:
    timeout: 8s
    stages:
      - {name: up, rate: 1, rampTo: 7, duration: 2m}
      - {name: peak, rate: 7, duration: 5m}
      - {name: down, rate: 7, rampTo: 1, duration: 2m}
  objectives:
    - {metric: e2e, percentile: 95, max: 2s}
