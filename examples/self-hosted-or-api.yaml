# Your own server against a hosted API, under the same requests. The prices are made up: fill in yours.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: self-hosted-or-api}
spec:
  targets:
    - name: own
      url: "http://127.0.0.1:8000"
      price: {perGpuHour: 2.00, gpus: 1}
    - name: hosted
      url: https://llm.example.com/v1
      model: small-fast
      apiKey: {env: LLM_API_KEY}  # in a cluster: {secretKeyRef: {name: llm, key: token}}
      price: {perMillionInputTokens: 0.10, perMillionOutputTokens: 0.40}
  workload: {promptTokens: 800, outputTokens: 100}
  load:
    stages:
      - sweep: {rate: [2, 8]}
        duration: 1m
  objectives:
    - {metric: ttft, percentile: 95, max: 1s}
  demand: {rate: 5}
  passWhen: AnyTarget
