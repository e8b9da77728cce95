# Two kinds of traffic behind one router: quick questions for a small model, and conversations with a large one.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: router-mix}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: qwen}
  workload:
    mix:
      - name: quick
        model: small
        weight: 4
        promptTokens: 200
        outputTokens: 20
        objectives: [{metric: e2e, percentile: 95, max: 1s}]
      - name: chat
        model: large
        promptTokens: 600
        outputTokens: 60
        conversation: {turns: 3, thinkTime: 2s, turnTokens: 40}
        objectives: [{metric: ttft, percentile: 95, max: 1s}]
  load:
    stages:
      - {rate: 5, duration: 2m}
