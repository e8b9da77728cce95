"""Reads manifests and checks them as the API server would, with messages that say what to write."""

import difflib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from latbench.errors import BadInput
from latbench.files.documents import MOST_BYTES, Document, Steps, read_documents
from latbench.spec.base import FreeForm, Model, ObjectName
from latbench.spec.benchmark import GROUP, KIND, VERSION, BenchmarkSpec
from latbench.spec.schedule import LONGEST_NAMES, SCHEDULE_KIND, ScheduleSpec
from latbench.spec.size import MOST_DEPTH, TOO_DEEP, is_too_deep

MOST_PROBLEMS = 20
_FREE_FORM = {"extraBody", "podTemplate"}
_MAY_BE_SECRET = {"apiKey", "headers", "url", "env"}
_ADVICE = {
    "model_type": "write a mapping with the fields {fields}",
    "dict_type": "write a mapping",
    "list_type": "write a list, with '- ' before each item",
    "string_type": "write text, in quotes",
    "int_type": "write a whole number, without quotes",
    "float_type": "write a number, without quotes",
    "bool_type": "write true or false, without quotes",
    "literal_error": "write {expected}",
    "string_pattern_mismatch": "write text that matches {pattern}",
    "too_short": "write at least {min_length}",
    "too_long": "write at most {max_length}",
    "string_too_long": "write at most {max_length} characters",
    "value_error": "{error}",
}
M = TypeVar("M", bound=Model)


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


def _suggest(word: object, choices: Iterable[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word)[:100].lower(), by_lower, n=1, cutoff=0.7)
    return f"did you mean {by_lower[close[0]]}?" if close else ""


def _models(annotation: Any) -> Iterator[type[Model]]:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation
    for part in get_args(annotation):
        yield from _models(part)


def _fields(root: type[Model], path: Steps) -> list[str]:
    """The names that the mapping at the path accepts."""
    annotation: Any = root
    for step in [*(step for step in path if isinstance(step, str)), ""]:
        fields = {
            field.alias or to_camel(name): field.annotation
            for model in _models(annotation)
            for name, field in model.model_fields.items()
        }
        annotation = fields.get(step)
    return list(fields)


def _show(value: Any, path: Steps = ()) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else f"a list of {len(value)}"
    if isinstance(value, str) and _MAY_BE_SECRET.intersection(path):
        return "text (not shown, as it may be secret)"
    text = json.dumps(value, ensure_ascii=not str(value).isprintable())
    return text if len(text) <= 60 else text[:57] + "..."


def _explain(error: ErrorDetails, root: type[Model]) -> tuple[Steps, str]:
    kind, found, context = error["type"], error["input"], error.get("ctx", {})
    path = [step for step in error["loc"] if not re.fullmatch(r"<\w+>|\[key\]", str(step))]
    if kind == "missing":
        return path, "missing; it is required"
    if kind == "extra_forbidden":
        fields = _fields(root, path[:-1])
        return path, "unknown field; " + (_suggest(error["loc"][-1], fields) or f"write one of {', '.join(fields)}")
    advice = error["msg"].replace("Input should be", "it must be").replace("String should", "it must")
    if kind in _ADVICE:
        advice = _ADVICE[kind].format(fields=", ".join(_fields(root, path)), **context)
    if kind == "string_pattern_mismatch" and context["pattern"].startswith("^[a-z0-9]("):
        advice = "write lower-case letters, digits, '-' and '.', with a letter or digit at each end"
    if kind == "literal_error":
        advice = _suggest(found, re.findall("'(.*?)'", context["expected"])) or advice
    if kind == "value_error" and isinstance(found, dict):
        return path, advice
    return path, f"found {_show(found, path)}; {advice}"


def _without_nulls(value: Any) -> Any:
    """The API server treats a null as an absent field, except where it keeps fields as they are."""
    if isinstance(value, dict):
        return {k: v if k in _FREE_FORM else _without_nulls(v) for k, v in value.items() if v is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parse(model: type[M], raw: Any, at: Steps, document: Document | None = None) -> M:
    try:
        return model.model_validate(_without_nulls(raw), strict=True, by_alias=True, by_name=False)
    except ValidationError as failure:
        errors = failure.errors()
    lines = []
    for error in errors[:MOST_PROBLEMS]:
        path, problem = _explain(error, model)
        steps = (f"[{step}]" if isinstance(step, int) else f".{json.dumps(step[:60])[1:-1]}" for step in (*at, *path))
        line = f"line {document.line((*at, *path))}: " if document else ""
        lines.append(f"{line}{''.join(steps).removeprefix('.')}: {problem}")
    if len(errors) > MOST_PROBLEMS:
        lines[-1] += f" (and {len(errors) - MOST_PROBLEMS:,} more problems)"
    raise BadInput("\n".join(lines))


def _parse_stored(model: type[M], raw: dict[str, Any]) -> M:
    """The API server does not limit nesting."""
    if is_too_deep(raw, MOST_DEPTH - 1):
        raise BadInput(f"spec: {TOO_DEEP}; flatten extraBody or podTemplate")
    return _parse(model, raw, ["spec"])


def parse_spec(raw: dict[str, Any]) -> BenchmarkSpec:
    """Raises BadInput with one line for each problem."""
    return _parse_stored(BenchmarkSpec, raw)


def parse_schedule(raw: dict[str, Any]) -> ScheduleSpec:
    return _parse_stored(ScheduleSpec, raw)


def _own_manifest(document: Document) -> Manifest:
    resource = _parse(_Resource, document.value, [], document)
    names = {"name": resource.metadata.get("name"), "namespace": resource.metadata.get("namespace") or None}
    names["name"] = names["name"] or str(resource.metadata.get("generateName", "")).rstrip("-.") or None
    metadata = _parse(_Metadata, names, ["metadata"], document)
    if len(metadata.name) > (most := LONGEST_NAMES[resource.kind]):
        line = document.line(["metadata", "name"])
        raise BadInput(f"line {line}: metadata.name: use at most {most} characters, as it becomes a label")
    if resource.kind == KIND:
        spec = _parse(BenchmarkSpec, resource.spec, ["spec"], document)
    else:
        spec = _parse(ScheduleSpec, resource.spec, ["spec"], document).template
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
        raise BadInput(f"line {document.line(['apiVersion'])}: apiVersion: found {_show(version)}; write {own_version}")
    elif version.lower().startswith("latbench"):
        advice = _suggest(kind, own_kinds) or f"write {' or '.join(own_kinds)}"
        raise BadInput(f"line {document.line(['kind'])}: kind: found {_show(kind)}; {advice}")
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
            return _all_manifests(sys.stdin.buffer.read(MOST_BYTES + 1))
        with open(path, "rb") as file:
            return _all_manifests(file.read(MOST_BYTES + 1))
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput("\n".join(f"{name}, {line}" for line in str(error).split("\n"))) from None
