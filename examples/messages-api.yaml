# An agent that calls a tool in every turn, through Anthropic's Messages API.
# Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: messages-api}
spec:
  targets:
    - name: server
      url: "http://127.0.0.1:8000"
      # For Anthropic: url: https://api.anthropic.com, a model, and apiKey: {env: ANTHROPIC_API_KEY}
  workload:
    api: Messages
    promptTokens: 2000
    outputTokens: 200
    conversation: {turns: 5, turnTokens: 300}
    extraBody:
      system: You are a coding assistant.
      tool_choice: {type: any}
      tools:
        - name: read_file
          description: Returns the text of a file.
          input_schema: {type: object, properties: {path: {type: string}}, required: [path]}
  load:
    stages:
      - concurrency: 8
        duration: 1m
  objectives:
    - {metric: e2e, percentile: 95, max: 10s}
