"""Renders a KEDA ScaledObject that keeps each replica of a Deployment at a number of requests in flight."""

import json
import re

import yaml

from latbench.engines import ENGINES
from latbench.engines.row import Metrics
from latbench.errors import BadInput

_MAX_NAME_LENGTH = 54
"""KEDA puts keda-hpa- before it, and the whole becomes a label."""


def _total(metrics: Metrics, signal: str, matchers: list[str]) -> str:
    """A figure counts once, though each GPU of a replica may report it, and two jobs may scrape the pod."""
    name = metrics.names[signal][0]
    required = [f"{label}={json.dumps(value)}" for label, value in metrics.required_labels.get(name, {}).items()]
    return f"sum(max by ({','.join(['pod', *sorted(metrics.labels)])}) ({name}{{{','.join([*matchers, *required])}}}))"


def _query(server: str | None, namespace: str, deployment: str) -> str:
    """The mean over a minute, as the number in flight changes with each arrival."""
    metrics = next((engine.metrics for engine in ENGINES if engine.name == server), None)
    if not (metrics and {"running", "waiting"} <= metrics.names.keys()):
        raise BadInput(f"latbench knows no gauges of running and waiting requests for {server or 'this server'}")
    # A JSON string is also a PromQL string. A Deployment's pod ends in its template's hash and a random part.
    pods = json.dumps(f"{re.escape(deployment)}-[a-z0-9]+-[a-z0-9]+".replace(r"\-", "-"))
    matchers = [f"namespace={json.dumps(namespace)}", f"pod=~{pods}"]
    return f"avg_over_time(({_total(metrics, 'running', matchers)} + {_total(metrics, 'waiting', matchers)})[1m:10s])"


def render_scaled_object(server: str | None, namespace: str, deployment: str, prometheus: str, in_flight: float) -> str:
    """KEDA divides the query's value by the threshold to get the number of replicas."""
    trigger = {
        "serverAddress": prometheus,
        "query": _query(server, namespace, deployment),
        "threshold": f"{in_flight:.3f}",
        # Otherwise a server that is not scraped looks idle, and is scaled down.
        "ignoreNullValues": "false",
    }
    scaled_object = {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": deployment[:_MAX_NAME_LENGTH].rstrip("-."), "namespace": namespace},
        "spec": {
            "scaleTargetRef": {"name": deployment},
            "minReplicaCount": 1,  # With no replica there are no gauges to scale up by.
            "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
        },
    }
    return yaml.safe_dump(scaled_object, sort_keys=False, width=1000)
