# Conversations through OpenAI's Responses API, with the history sent each turn and with the history stored.
# Start vLLM with VLLM_ENABLE_RESPONSES_API_STORE=1, or it stores nothing.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: responses-api}
spec:
  targets:
    - name: server
      url: "http://127.0.0.1:8000"
  workload:
    api: Responses
    promptTokens: 2000
    outputTokens: 200
  load:
    stages:
      - name: sent
        concurrency: 8
        duration: 1m
        workload:
          conversation: {turns: 5}
      - name: stored
        concurrency: 8
        duration: 1m
        workload:
          conversation: {turns: 5, previousResponseId: true}
  objectives:
    - {metric: ttft, percentile: 95, max: 1s}
