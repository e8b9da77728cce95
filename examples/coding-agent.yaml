# How many coding agents one server carries, if 90% of their tasks wait no more than two minutes for the model.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: coding-agent}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # your router, so that it can keep a session on one replica
  workload:
    promptTokens: 6000
    sharedPrefix: {tokens: 5000}  # the system prompt and the tools
    outputTokens: {distribution: LogNormal, mean: 150, stddev: 150, max: 1500}
    conversation:
      turns: {distribution: LogNormal, mean: 20, stddev: 15, max: 200}
      thinkTime: {distribution: LogNormal, mean: 1s, stddev: 2s, max: 30s}  # a tool runs
      turnTokens: {distribution: LogNormal, mean: 700, stddev: 900, max: 6000}  # its result
      compaction: {atTokens: 28000, toTokens: 10000}
      sessionHeader: x-session-id
  load:
    search: {by: Concurrency, tolerance: 0.1}
  objectives:
    - {metric: wait, percentile: 90, max: 2m}
    - {metric: ttft, percentile: 95, max: 2s}
