"""Reads benchmarks and schedules from a manifest file, or from resources that the API server returns."""

import errno
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from latbench.errors import BadInput
from latbench.manifest.documents import MAX_BYTES, Document, read_documents
from latbench.manifest.hints import suggest
from latbench.manifest.validation import ModelT, describe_value, parse
from latbench.spec.base import FreeForm, Model, ObjectName
from latbench.spec.benchmark import GROUP, KIND, VERSION, BenchmarkSpec
from latbench.spec.schedule import MAX_NAME_LENGTHS, SCHEDULE_KIND, ScheduleSpec
from latbench.spec.size import MAX_DEPTH, TOO_DEEP, is_too_deep

_KINDS = (KIND, SCHEDULE_KIND)
_API_VERSION = f"{GROUP}/{VERSION}"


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
    """The top level of a document. Its parts are validated one by one afterwards."""

    api_version: str
    kind: str
    metadata: FreeForm
    spec: FreeForm
    status: FreeForm | None = None


# These two give the hints for a field of the spec that was written at the top level.
class _BenchmarkLayout(_Resource):
    spec: BenchmarkSpec  # type: ignore[assignment]


class _ScheduleLayout(_Resource):
    spec: ScheduleSpec  # type: ignore[assignment]


def _parse_resource(model: type[ModelT], raw: dict[str, Any], new: bool) -> ModelT:
    # The API server does not limit nesting. The spec is one level below the top of its resource.
    if is_too_deep(raw, MAX_DEPTH - 1):
        raise BadInput(f"spec: {TOO_DEEP}; flatten extraBody or podTemplate")
    return parse(model, raw, ["spec"], new=new)


def parse_spec(raw: dict[str, Any], *, new: bool = True) -> BenchmarkSpec:
    """Raises BadInput with one line for each problem. Set `new` false for a spec whose run has begun."""
    return _parse_resource(BenchmarkSpec, raw, new)


def parse_schedule(raw: dict[str, Any], *, new: bool = True) -> ScheduleSpec:
    return _parse_resource(ScheduleSpec, raw, new)


def _metadata(resource: _Resource, document: Document) -> _Metadata:
    name = resource.metadata.get("name") or str(resource.metadata.get("generateName", "")).rstrip("-.")
    fields = {"name": name or None, "namespace": resource.metadata.get("namespace") or None}
    metadata = parse(_Metadata, fields, ["metadata"], document)
    max_length = MAX_NAME_LENGTHS[resource.kind]
    if len(metadata.name) > max_length:
        line = document.line(["metadata", "name"])
        raise BadInput(f"line {line}: metadata.name: use at most {max_length} characters, as it becomes a label")
    return metadata


def _latbench_manifest(document: Document) -> Manifest:
    layout = _BenchmarkLayout if document.value["kind"] == KIND else _ScheduleLayout
    resource = parse(_Resource, document.value, [], document, layout=layout)
    metadata = _metadata(resource, document)
    if resource.kind == KIND:
        spec = parse(BenchmarkSpec, resource.spec, ["spec"], document)
    else:
        spec = parse(ScheduleSpec, resource.spec, ["spec"], document).template
    return Manifest(metadata.name, metadata.namespace, resource.kind, document.value, spec)


def _manifests(document: Document) -> Iterator[Manifest]:
    raw = document.value
    if not isinstance(raw, dict) or not raw.get("kind") or not raw.get("apiVersion"):
        start = f"'apiVersion: {_API_VERSION}' and 'kind: {KIND}'"
        values_file = "check a Helm values file with `helm template CHART -f FILE | latbench validate -`"
        raise BadInput(f"line {document.line()}: a document needs apiVersion and kind, such as {start}; {values_file}")
    kind, version = str(raw["kind"]), str(raw["apiVersion"])
    if kind.endswith("List") and isinstance(raw.get("items"), list):  # As `kubectl get -o yaml` prints.
        for item in document.items("items"):
            yield from _manifests(item)
    elif kind in _KINDS and version == _API_VERSION:
        yield _latbench_manifest(document)
    elif kind in _KINDS:
        line = document.line(["apiVersion"])
        raise BadInput(f"line {line}: apiVersion: found {describe_value(version)}; write {_API_VERSION}")
    elif version.lower().startswith("latbench"):
        advice = suggest(kind, _KINDS) or f"write {' or '.join(_KINDS)}"
        raise BadInput(f"line {document.line(['kind'])}: kind: found {describe_value(kind)}; {advice}")
    else:
        metadata = raw["metadata"] if isinstance(raw.get("metadata"), dict) else {}
        yield Manifest(str(metadata.get("name", "")), metadata.get("namespace"), kind, raw, None)


def _all_manifests(data: bytes) -> list[Manifest]:
    manifests: list[Manifest] = []
    seen = set()
    for document in read_documents(data):
        for manifest in _manifests(document):
            identity = (manifest.kind, str(manifest.namespace), manifest.name)
            if identity in seen:
                raise BadInput(f"line {document.line()}: a second {manifest.kind} named {manifest.name}; rename it")
            if manifest.spec:
                seen.add(identity)
            manifests.append(manifest)
    if not seen:
        found = ", ".join(sorted({manifest.kind for manifest in manifests})) or "nothing"
        raise BadInput(f"line 1: no {KIND} in the file; found {found}")
    return manifests


def _read_bytes(path: str) -> bytes:
    """Reads one byte more than the limit, so that a file that is too large can be told from one that fits."""
    if path != "-":
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    if sys.stdin is None:
        raise OSError(errno.EBADF, "it is closed")
    return sys.stdin.buffer.read(MAX_BYTES + 1)


def read_manifest(path: str | Path) -> list[Manifest]:
    """Every document of a YAML or JSON file, or of standard input for "-", in order. At least one has a spec."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        return _all_manifests(_read_bytes(str(path)))
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput("\n".join(f"{name}, {line}" for line in str(error).split("\n"))) from None
