# Replays agent sessions, eight at a time. The three in the file are made up, and each has two parallel subagents.
apiVersion: latbench.dev/v1alpha1
kind: LatencyBenchmark
metadata: {name: recorded-sessions}
spec:
  targets:
    - {name: prod, url: "http://127.0.0.1:8000"}
  workload:
    sessions: {path: agent-sessions.jsonl}  # in a cluster: configMap, persistentVolumeClaim or url
    conversation: {sessionHeader: x-session-id}
  load:
    stages:
      - {concurrency: 8, requests: 60}
  objectives:
    - {metric: session, percentile: 95, max: 20s}
