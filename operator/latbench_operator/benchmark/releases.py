"""Keeps a chart's earlier benchmarks, which hold its earlier results, out of its application's health in Argo CD."""

import math

from latbench.kube.api import Api, Object
from latbench.spec.benchmark import KIND
from latbench_operator.names import RELEASE, SERIES, annotation, label, name_of

_IGNORE_HEALTH = "argocd.argoproj.io/ignore-healthcheck"


def _is_tracked_by_argo_cd(benchmark: Object) -> bool:
    return bool(
        annotation(benchmark, "argocd.argoproj.io/tracking-id") or label(benchmark, "app.kubernetes.io/instance")
    )


def reconcile_release(api: Api, namespace: str, name: str) -> float:
    """`name` is the chart's ConfigMap, which names its current benchmark. After a rollback that is an earlier one."""
    if release := api.get("ConfigMap", namespace, name):
        current = release.get("data", {}).get("benchmark")
        for benchmark in api.find(KIND, namespace, SERIES, metadata_only=True):
            if annotation(benchmark, RELEASE) != name or not _is_tracked_by_argo_cd(benchmark):
                continue
            is_earlier = name_of(benchmark) != current
            if is_earlier != bool(annotation(benchmark, _IGNORE_HEALTH)):
                change = {"metadata": {"annotations": {_IGNORE_HEALTH: "true" if is_earlier else None}}}
                api.patch(KIND, namespace, name_of(benchmark), change)
    return math.inf
