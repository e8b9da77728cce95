"""The checks of a spec that hold only in a cluster."""

from collections.abc import Iterator
from typing import Any

from latbench.errors import BadInput
from latbench.spec.benchmark import BenchmarkSpec
from latbench_operator.benchmark.caps import over_caps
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


def _is_container(container: Any) -> bool:
    """Checks the parts that the operator reads. The API server checks the rest."""
    if not isinstance(container, dict) or "name" not in container:
        return False
    for field, kind in (("command", str), ("args", str), ("env", dict)):
        items = container.get(field) or []
        if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
            return False
    return True


def _is_template(template: Any) -> bool:
    match template:
        case {"spec": {"containers": [*containers]}} if not all(map(_is_container, containers)):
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
            example = "{metadata: {...}, spec: {containers: [{name: ..., args: [TEXT]}]}}"
            yield f"spec.{field}podTemplate: write a pod template with named containers, as in {example}"


def admit(spec: BenchmarkSpec, limits: Limits) -> None:
    if problems := [*_local_only(spec), *over_caps(spec, limits), *_bad_templates(spec)]:
        raise BadInput("; ".join(problems))
