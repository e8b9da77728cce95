# A voice assistant: one caller at a time, and half a second until the reply can start to be spoken.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: voice-assistant}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}  # in a cluster: service: {name: qwen}
  workload: {promptTokens: 800, outputTokens: 100}
  load:
    stages:
      - {name: one-caller, concurrency: 1, requests: 100}
  objectives:
    - {metric: ttfo, percentile: 95, max: 500ms}
