"""The checks of a spec that hold only in a cluster."""

from collections.abc import Iterator
from typing import Any

from latbench.errors import BadInput
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.stages import expand_stages
from latbench_operator.settings import Limits


def _local_only(spec: BenchmarkSpec) -> Iterator[str]:
    for index, target in enumerate(spec.targets):
        credentials = {"apiKey": target.api_key}
        credentials |= {f"headers[{n}].valueFrom": header.value_from for n, header in enumerate(target.headers or [])}
        for field, credential in credentials.items():
            if credential and credential.env:
                yield f"spec.targets[{index}].{field}: env is for `latbench run`; in a cluster use secretKeyRef"
        if target.ca and target.ca.path:
            yield f"spec.targets[{index}].ca: path is for `latbench run`; in a cluster use configMapKeyRef"
    if (file := spec.data_file) and file.path:
        field = "load.replay.trace" if spec.load.replay else "workload.dataset"
        yield f"spec.{field}: path is for `latbench run`; in a cluster use configMap, persistentVolumeClaim or url"


def _over_limits(spec: BenchmarkSpec, limits: Limits) -> Iterator[str]:
    stages = expand_stages(spec.load)
    asked = {
        "rate": max((max(stage.rate or 0, stage.ramp_to or 0) for stage in stages), default=0),
        "concurrency": max((stage.concurrency or 0 for stage in stages), default=0),
        "workers": spec.load.workers or 0,
    }
    for field, most in limits:
        if most is not None and asked[field] > most:
            yield f"spec.load: {field} {asked[field]:g} is over the administrator's limit of {most:g}; lower it"


def _is_template(template: Any) -> bool:
    match template:
        case {"spec": {"containers": [*containers]}} if not all(
            isinstance(c, dict) and "name" in c for c in containers
        ):
            return False
        case {"spec": {"containers": containers}} if not isinstance(containers, list):
            return False
    return template.keys() <= {"metadata", "spec"} and all(isinstance(part, dict) for part in template.values())


def _bad_templates(spec: BenchmarkSpec) -> Iterator[str]:
    templates = {
        f"targets[{n}].vllm.": target.vllm.pod_template for n, target in enumerate(spec.targets) if target.vllm
    }
    for field, template in {"": spec.pod_template, **templates}.items():
        if template and not _is_template(template):
            example = "{metadata: {...}, spec: {containers: [{name: ...}]}}"
            yield f"spec.{field}podTemplate: write a pod template with named containers, as in {example}"


def admit(spec: BenchmarkSpec, limits: Limits) -> None:
    if problems := [*_local_only(spec), *_over_limits(spec, limits), *_bad_templates(spec)]:
        raise BadInput("; ".join(problems))
