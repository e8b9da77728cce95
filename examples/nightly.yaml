# Each night, starts a copy of the Deployment `qwen`, measures it, and compares it with the nights before.
# The copy has production's image and flags of that moment, and production gets no load.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmarkSchedule
metadata:
  name: nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Europe/Berlin
  template:
    targets:
      - name: qwen
        vllm: {fromDeployment: qwen}
    workload: {promptTokens: 800, outputTokens: 100}
    load:
      stages:
        - {name: single, concurrency: 1, duration: 2m}
        - {name: busy, rate: 5, duration: 5m}
    objectives:
      - {metric: ttft, percentile: 95, max: 500ms}
