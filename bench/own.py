"""How latbench itself is run and read. Its records carry reply ids, so each request is joined to its own truth."""

import csv
import json
import subprocess
import sys

import numpy as np

from bench.trial import StageMetrics, Tool
from support.referee import ROOT


def _command(load, url, folder, seed):
    level = {"rate": load.rate} if load.rate else {"concurrency": load.concurrency}
    spec = {
        "targets": [{"name": "referee", "url": url}],
        "workload": {
            "api": load.api,
            "stream": load.stream,
            "promptTokens": load.prompt_tokens,
            "outputTokens": load.output_tokens or None,
            **load.workload,
        },
        "load": {
            "workers": load.workers,
            "seed": seed,
            "maxAttempts": 1,  # A repeat would hide where the client fails, and add to its CPU time.
            "warmup": f"{load.warmup_s}s",
            "stages": [level | {"duration": f"{load.seconds}s"}],
        },
    }
    manifest = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "bench"}}
    (folder / "manifest.yaml").write_text(json.dumps(manifest | {"spec": spec}))
    return [sys.executable, "-m", "latbench", "run", "manifest.yaml", "--output", "out", "--records"]


def _read(folder, server):
    stage = json.loads((folder / "out/result.json").read_text())["targets"][0]["stages"][0]
    with (folder / "out/records.csv").open() as file:
        records = [row for row in csv.DictReader(file) if row["phase"] == "measured" and not row["error"]]
    latency_ms = {metric: stage[f"{metric}Ms"] for metric in ("ttft", "e2e") if f"{metric}Ms" in stage}
    version = subprocess.run(["git", "describe", "--always"], cwd=ROOT, capture_output=True, text=True)
    details = {
        "commit": version.stdout.strip(),
        "valid": stage["valid"],
        "problems": {problem["kind"]: problem["message"] for problem in stage["problems"]},
        "lag_p99_ms": stage["client"].get("sendLagMs", {}).get("p99"),
        "request_error_p99_ms": {metric: _request_error_p99_ms(records, server, metric) for metric in latency_ms},
    }
    requests = stage["requests"]
    ids = [row["id"] for row in records]
    return StageMetrics(requests["succeeded"], requests["planned"] - requests["succeeded"], latency_ms, ids, details)


def _request_error_p99_ms(records, server, metric):
    """The referee's clock starts when a request arrives, so the time spent connecting is taken off."""
    errors = [
        float(row[f"{metric}_ms"]) - float(row["connect_ms"] or 0) - getattr(server.truth_of(row["id"]), f"{metric}_ms")
        for row in records
    ]
    return np.percentile(np.abs(errors), 99)


LATBENCH = Tool("latbench", _command, _read, "inverted_cdf")
