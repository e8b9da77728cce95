"""The checks of a spec that hold only in a cluster."""

from collections.abc import Iterator
from typing import Any

from latbench.errors import BadInput
from latbench.kube.api import Object
from latbench.spec.benchmark import BenchmarkSpec
from latbench_operator.caps import over_caps
from latbench_operator.settings import Limits


def _local_only_fields(spec: BenchmarkSpec) -> Iterator[str]:
    for index, target in enumerate(spec.targets):
        credentials = {"apiKey": target.api_key}
        for position, header in enumerate(target.headers or []):
            credentials[f"headers[{position}].valueFrom"] = header.value_from
        for field, credential in credentials.items():
            if credential and credential.env:
                yield f"spec.targets[{index}].{field}: env is for `latbench run`; in a cluster use secretKeyRef"
        if target.ca and target.ca.path:
            yield f"spec.targets[{index}].ca: path is for `latbench run`; in a cluster use configMapKeyRef"
    if (file := spec.data_file) and file.path:
        field = "load.replay.trace" if spec.load.replay else "workload.dataset"
        if spec.workload.sessions:
            field = "workload.sessions"
        yield f"spec.{field}: path is for `latbench run`; in a cluster use configMap, persistentVolumeClaim or url"


def _is_container(container: Any) -> bool:
    """Checks the parts that the operator reads. The API server checks the rest."""
    if not isinstance(container, dict) or "name" not in container:
        return False
    for field, item_type in (("command", str), ("args", str), ("env", dict)):
        items = container.get(field) or []
        if not isinstance(items, list) or not all(isinstance(item, item_type) for item in items):
            return False
    return True


def _is_template(template: Object) -> bool:
    if not template.keys() <= {"metadata", "spec"} or not all(isinstance(part, dict) for part in template.values()):
        return False
    containers = template.get("spec", {}).get("containers", [])
    return isinstance(containers, list) and all(map(_is_container, containers))


def _bad_templates(spec: BenchmarkSpec) -> Iterator[str]:
    templates = {"spec.podTemplate": spec.pod_template}
    for index, target in enumerate(spec.targets):
        if target.managed:
            templates[f"spec.targets[{index}].{target.managed.launch.name}.podTemplate"] = target.managed.pod_template
    for field, template in templates.items():
        if template and not _is_template(template):
            example = "{metadata: {...}, spec: {containers: [{name: ..., args: [TEXT]}]}}"
            yield f"{field}: write a pod template with named containers, as in {example}"


def admit(spec: BenchmarkSpec, limits: Limits) -> None:
    """Raises BadInput, with every problem that was found."""
    if problems := [*_local_only_fields(spec), *over_caps(spec, limits), *_bad_templates(spec)]:
        raise BadInput("; ".join(problems))
