"""Parses a value into a model as the API server would, and words each mistake with its place and its cure."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from latbench.errors import BadInput
from latbench.files.documents import Document, Steps
from latbench.spec.base import NEW_SPEC, Model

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


def suggest(word: object, choices: Iterable[str]) -> str:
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


def show(value: Any, path: Steps = ()) -> str:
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
        return path, "unknown field; " + (suggest(error["loc"][-1], fields) or f"write one of {', '.join(fields)}")
    advice = error["msg"].replace("Input should be", "it must be").replace("String should", "it must")
    if kind in _ADVICE:
        advice = _ADVICE[kind].format(fields=", ".join(_fields(root, path)), **context)
    if kind == "string_pattern_mismatch" and context["pattern"].startswith("^[a-z0-9]("):
        advice = "write lower-case letters, digits, '-' and '.', with a letter or digit at each end"
    if kind == "literal_error":
        advice = suggest(found, re.findall("'(.*?)'", context["expected"])) or advice
    if kind == "value_error" and isinstance(found, dict):
        return path, advice
    return path, f"found {show(found, path)}; {advice}"


def _without_nulls(value: Any) -> Any:
    """The API server treats a null as an absent field, except where it keeps fields as they are."""
    if isinstance(value, dict):
        return {k: v if k in _FREE_FORM else _without_nulls(v) for k, v in value.items() if v is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def parse(model: type[M], raw: Any, at: Steps, document: Document | None = None, *, new: bool = True) -> M:
    """With `new` false, the value was accepted before, perhaps by an earlier release."""
    context = NEW_SPEC if new else None
    try:
        return model.model_validate(_without_nulls(raw), strict=True, by_alias=True, by_name=False, context=context)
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
