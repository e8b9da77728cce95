"""The Kubernetes operator that runs LatencyBenchmark resources."""
