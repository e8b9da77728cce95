"""The Secrets, ConfigMaps and claims without which a target's pods cannot do their work."""

from collections.abc import Iterator
from typing import NamedTuple

from latbench.kube.api import Object
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench_operator.pods.state import all_containers


class Reference(NamedTuple):
    kind: str
    name: str
    key: str = ""
    may_be_empty: bool = False
    """Whether it is used by envFrom."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + (f" with the key {self.key}" if self.key else "")


_KINDS = {"secret": "Secret", "configMap": "ConfigMap"}


def _in_source(source: Object) -> Iterator[Reference]:
    """`source` is a volume, a part of a projected one, a variable's valueFrom, or an item of envFrom."""
    for prefix, kind in _KINDS.items():
        named = source.get(prefix) or source.get(f"{prefix}Ref") or source.get(f"{prefix}KeyRef") or {}
        if (name := named.get("name") or named.get("secretName")) and not named.get("optional"):
            for item in named.get("items") or [named]:
                yield Reference(kind, name, item.get("key", ""), f"{prefix}Ref" in source)
    if claim := source.get("persistentVolumeClaim"):
        yield Reference("PersistentVolumeClaim", claim["claimName"])
    for part in source.get("projected", {}).get("sources", []):
        yield from _in_source(part)


def _in_pod(pod: Object) -> Iterator[Reference]:
    sources = [*pod["spec"].get("volumes", [])]
    for container in all_containers(pod):
        sources += container.get("envFrom", [])
        sources += [variable.get("valueFrom", {}) for variable in container.get("env", [])]
    for source in sources:
        yield from _in_source(source)


def references(spec: BenchmarkSpec, target: Target, pods: list[Object]) -> list[Reference]:
    found = [reference for pod in pods for reference in _in_pod(pod)]
    # The load pods mount these as optional, so that the coordinator can say which is missing.
    optional = [("ConfigMap", spec.data_file.config_map)] if spec.data_file else []
    if target.ca:
        optional += [("Secret", target.ca.secret_key_ref), ("ConfigMap", target.ca.config_map_key_ref)]
    found += [Reference(kind, ref.name, ref.key) for kind, ref in optional if ref]
    return sorted(set(found))


def is_met_by(reference: Reference, body: Object | None) -> bool:
    if not body:
        return False
    keys = [key for field in ("data", "binaryData", "stringData") for key in body.get(field) or {}]
    return not reference.key or reference.key in keys
