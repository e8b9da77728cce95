"""Reads the benchmarks and schedules of a manifest, or of the API server."""

import errno
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from latbench.errors import BadInput
from latbench.manifest.documents import MAX_BYTES, Document, read_documents
from latbench.manifest.hints import suggest
from latbench.manifest.validation import M, parse, show
from latbench.spec.base import FreeForm, Model, ObjectName
from latbench.spec.benchmark import GROUP, KIND, VERSION, BenchmarkSpec
from latbench.spec.schedule import MAX_NAME_LENGTHS, SCHEDULE_KIND, ScheduleSpec
from latbench.spec.size import MAX_DEPTH, TOO_DEEP, is_too_deep


class Manifest(NamedTuple):
    """One document of a file."""

    name: str
    namespace: str | None
    kind: str
    document: dict[str, Any]
    spec: BenchmarkSpec | None
    """A benchmark's spec or a schedule's template. None for other kinds, such as a Secret."""


class _Metadata(Model):
    name: ObjectName
    namespace: ObjectName | None = None


class _Resource(Model):
    api_version: str
    kind: str
    metadata: FreeForm
    spec: FreeForm
    status: FreeForm | None = None


class _BenchmarkLayout(_Resource):
    spec: BenchmarkSpec  # type: ignore[assignment]


class _ScheduleLayout(_Resource):
    spec: ScheduleSpec  # type: ignore[assignment]


def _parse_resource(model: type[M], raw: dict[str, Any], new: bool) -> M:
    """The API server does not limit nesting."""
    if is_too_deep(raw, MAX_DEPTH - 1):
        raise BadInput(f"spec: {TOO_DEEP}; flatten extraBody or podTemplate")
    return parse(model, raw, ["spec"], new=new)


def parse_spec(raw: dict[str, Any], *, new: bool = True) -> BenchmarkSpec:
    """Raises BadInput with one line for each problem. Set `new` false for a spec whose run has begun."""
    return _parse_resource(BenchmarkSpec, raw, new)


def parse_schedule(raw: dict[str, Any], *, new: bool = True) -> ScheduleSpec:
    return _parse_resource(ScheduleSpec, raw, new)


def _own_manifest(document: Document) -> Manifest:
    layout = _BenchmarkLayout if document.value["kind"] == KIND else _ScheduleLayout
    resource = parse(_Resource, document.value, [], document, layout=layout)
    names = {"name": resource.metadata.get("name"), "namespace": resource.metadata.get("namespace") or None}
    names["name"] = names["name"] or str(resource.metadata.get("generateName", "")).rstrip("-.") or None
    metadata = parse(_Metadata, names, ["metadata"], document)
    if len(metadata.name) > (most := MAX_NAME_LENGTHS[resource.kind]):
        line = document.line(["metadata", "name"])
        raise BadInput(f"line {line}: metadata.name: use at most {most} characters, as it becomes a label")
    if resource.kind == KIND:
        spec = parse(BenchmarkSpec, resource.spec, ["spec"], document)
    else:
        spec = parse(ScheduleSpec, resource.spec, ["spec"], document).template
    return Manifest(metadata.name, metadata.namespace, resource.kind, document.value, spec)


def _manifests(document: Document) -> Iterator[Manifest]:
    raw, own_kinds, own_version = document.value, (KIND, SCHEDULE_KIND), f"{GROUP}/{VERSION}"
    if not isinstance(raw, dict) or not raw.get("kind") or not raw.get("apiVersion"):
        start = f"'apiVersion: {own_version}' and 'kind: {KIND}'"
        raise BadInput(f"line {document.line()}: a document needs apiVersion and kind, such as {start}")
    kind, version = str(raw["kind"]), str(raw["apiVersion"])
    if kind.endswith("List") and isinstance(raw.get("items"), list):  # As `kubectl get -o yaml` prints.
        for item in document.items("items"):
            yield from _manifests(item)
    elif kind in own_kinds and version == own_version:
        yield _own_manifest(document)
    elif kind in own_kinds:
        raise BadInput(f"line {document.line(['apiVersion'])}: apiVersion: found {show(version)}; write {own_version}")
    elif version.lower().startswith("latbench"):
        advice = suggest(kind, own_kinds) or f"write {' or '.join(own_kinds)}"
        raise BadInput(f"line {document.line(['kind'])}: kind: found {show(kind)}; {advice}")
    else:
        metadata = raw["metadata"] if isinstance(raw.get("metadata"), dict) else {}
        yield Manifest(str(metadata.get("name", "")), metadata.get("namespace"), kind, raw, None)


def _all_manifests(data: bytes) -> list[Manifest]:
    manifests: list[Manifest] = []
    taken = set()
    for document in read_documents(data):
        for manifest in _manifests(document):
            if (identity := (manifest.kind, str(manifest.namespace), manifest.name)) in taken:
                raise BadInput(f"line {document.line()}: a second {manifest.kind} named {manifest.name}; rename it")
            if manifest.spec:
                taken.add(identity)
            manifests.append(manifest)
    if not taken:
        found = ", ".join(sorted({manifest.kind for manifest in manifests})) or "nothing"
        raise BadInput(f"line 1: no {KIND} in the file; found {found}")
    return manifests


def read_manifest(path: str | Path) -> list[Manifest]:
    """Every document of a YAML or JSON file, or of standard input for "-", in order. At least one has a spec."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        if str(path) == "-":
            if sys.stdin is None:
                raise OSError(errno.EBADF, "it is closed")
            return _all_manifests(sys.stdin.buffer.read(MAX_BYTES + 1))
        with open(path, "rb") as file:
            return _all_manifests(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput("\n".join(f"{name}, {line}" for line in str(error).split("\n"))) from None
