apiVersion: v2
name: latbench-compare
description: Finds the GPU pool that meets your latency objectives at the lowest cost. Needs latbench-operator.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
