"""Parses a value into a model as the API server would, and words each mistake with its place and its cure."""

import json
import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from latbench.errors import BadInput
from latbench.manifest.documents import Document, Steps
from latbench.manifest.hints import advice_for_unknown_field, fields_at, suggest
from latbench.redaction import masked, masked_prose
from latbench.secret_names import is_secret_name
from latbench.spec.base import NEW_SPEC, Model

MAX_PROBLEMS = 20
_FREE_FORM = {"extraBody", "podTemplate"}
# Fields in which a secret may stand under no name, or under one that its value does not show.
_UNNAMED_SECRETS = {"args", "env", "headers", "url"}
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


def _may_be_secret(value: Any, path: Steps) -> bool:
    names = [step for step in path if isinstance(step, str)]
    return any(name in _UNNAMED_SECRETS or is_secret_name(name) for name in names) or masked(value) != value


def show(value: Any, path: Steps = ()) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else f"a list of {len(value)}"
    if not isinstance(value, bool) and _may_be_secret(value, path):
        return f"{'text' if isinstance(value, str) else 'a number'} (not shown, as it may be secret)"
    text = json.dumps(value, ensure_ascii=not str(value).isprintable())
    return text if len(text) <= 60 else text[:57] + "..."


def _advice_for_text_as_number(field: str, text: str) -> str:
    """Empty where the text is a number that only needs its quotes taken off."""
    number = re.search(r"\d+(\.\d+)?", text)
    if number and number[0] == text:
        return ""
    if field in ("percentile", "percentiles"):
        return f"write the number alone, such as {number[0] if number else 95}"
    if field == "rate" and text.lower() in ("inf", "infinity", "max"):
        return "to send as fast as the server answers, set concurrency in place of rate"
    if text.endswith("%"):
        return "write a fraction, such as 0.05 for 5%"
    return "write a number alone, with no unit"


def _explain(error: ErrorDetails, root: type[Model]) -> tuple[Steps, str]:
    kind, found, context = error["type"], error["input"], error.get("ctx", {})
    path = [step for step in error["loc"] if not re.fullmatch(r"<\w+>|\[key\]", str(step))]
    names = tuple(step for step in path if isinstance(step, str))
    if kind == "missing":
        return path, "missing; it is required"
    if kind == "extra_forbidden":
        return path, f"unknown field; {advice_for_unknown_field(root, names[:-1], error['loc'][-1])}"
    advice = error["msg"].replace("Input should be", "it must be").replace("String should", "it must")
    if kind in _ADVICE:
        advice = _ADVICE[kind].format(fields=", ".join(fields_at(root, names)), **context)
    if kind in ("int_type", "float_type") and isinstance(found, str):
        advice = _advice_for_text_as_number(names[-1], found) or advice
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


def parse(
    model: type[M],
    raw: Any,
    at: Steps,
    document: Document | None = None,
    *,
    new: bool = True,
    layout: type[Model] | None = None,
) -> M:
    """With `new` false, the value was accepted before, perhaps by an earlier release.

    `layout` is the model that hints are taken from, where `model` leaves a part free-form.
    """
    context = NEW_SPEC if new else None
    try:
        return model.model_validate(_without_nulls(raw), strict=True, by_alias=True, by_name=False, context=context)
    except ValidationError as failure:
        errors = failure.errors()
    lines = []
    for error in errors[:MAX_PROBLEMS]:
        path, problem = _explain(error, layout or model)
        steps = (
            f"[{step}]" if isinstance(step, int) else f".{json.dumps(masked_prose(step)[:60])[1:-1]}"
            for step in (*at, *path)
        )
        line = f"line {document.line((*at, *path))}: " if document else ""
        lines.append(f"{line}{''.join(steps).removeprefix('.')}: {problem}")
    if len(errors) > MAX_PROBLEMS:
        lines[-1] += f" (and {len(errors) - MAX_PROBLEMS:,} more problems)"
    raise BadInput("\n".join(lines))
