apiVersion: v2
name: latbench-operator
description: Runs LatencyBenchmark resources, which measure the latency of LLM servers under load
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
