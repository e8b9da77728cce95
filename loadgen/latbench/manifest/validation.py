"""Parses a value into a model as the API server would, and says where each mistake is and how to mend it."""

import json
import re
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from latbench.errors import BadInput
from latbench.manifest.documents import Document, FieldPath
from latbench.manifest.hints import Place, advice_for_unknown_field, fields_at, suggest
from latbench.redaction import masked, masked_prose
from latbench.secret_names import is_secret_name
from latbench.spec.base import NAME_PATTERN, NEW_SPEC, Model

MAX_PROBLEMS = 20
_MAX_QUOTED_CHARACTERS = 60
_FREE_FORM = {"extraBody", "podTemplate"}
# A value in these fields may be a secret whatever its own name is, so errors never quote it.
_FIELDS_WITH_SECRETS = {"args", "env", "headers", "url"}
# By the type of pydantic's error.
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
ModelT = TypeVar("ModelT", bound=Model)


def _may_be_secret(value: Any, path: FieldPath) -> bool:
    names = [step for step in path if isinstance(step, str)]
    return any(name in _FIELDS_WITH_SECRETS or is_secret_name(name) for name in names) or masked(value) != value


def describe_value(value: Any, path: FieldPath = ()) -> str:
    """The value as an error may quote it: short, printable, and never a secret."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if not isinstance(value, bool) and _may_be_secret(value, path):
        return f"{'text' if isinstance(value, str) else 'a number'} (not shown, as it may be secret)"
    text = json.dumps(value, ensure_ascii=not str(value).isprintable())
    if len(text) > _MAX_QUOTED_CHARACTERS:
        return text[: _MAX_QUOTED_CHARACTERS - 3] + "..."
    return text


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


def _advice(error: ErrorDetails, root: type[Model], names: Place) -> str:
    error_type = error["type"]
    found = error["input"]
    context = error.get("ctx", {})
    specific = ""
    if error_type in ("int_type", "float_type") and isinstance(found, str):
        specific = _advice_for_text_as_number(names[-1], found)
    elif error_type == "string_pattern_mismatch" and context["pattern"] == NAME_PATTERN:
        specific = "write lower-case letters, digits, '-' and '.', with a letter or digit at each end"
    elif error_type == "literal_error":
        specific = suggest(found, choices=re.findall("'(.*?)'", context["expected"]))
    if specific:
        return specific
    if error_type in _ADVICE:
        return _ADVICE[error_type].format(fields=", ".join(fields_at(root, names)), **context)
    return error["msg"].replace("Input should be", "it must be").replace("String should", "it must")


def _path_of(error: ErrorDetails) -> FieldPath:
    """Without the steps that pydantic adds for a member of a union, such as <number>, and for a mapping's key."""
    return [step for step in error["loc"] if not re.fullmatch(r"<\w+>|\[key\]", str(step))]


def _explanation(error: ErrorDetails, root: type[Model]) -> str:
    path = _path_of(error)
    names = tuple(step for step in path if isinstance(step, str))
    if error["type"] == "missing":
        return "missing; it is required"
    if error["type"] == "extra_forbidden":
        return f"unknown field; {advice_for_unknown_field(root, names[:-1], error['loc'][-1])}"
    advice = _advice(error, root, names)
    is_about_whole_mapping = error["type"] == "value_error" and isinstance(error["input"], dict)
    if is_about_whole_mapping:
        return advice
    return f"found {describe_value(error['input'], path)}; {advice}"


def _describe_path(path: FieldPath) -> str:
    """Such as: spec.targets[0].url. An unknown key is the user's own text, so it is masked, cut and escaped."""
    text = ""
    for step in path:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            quoted = json.dumps(masked_prose(step)[:_MAX_QUOTED_CHARACTERS])
            text += f".{quoted[1:-1]}"
    return text.removeprefix(".")


def _without_nulls(value: Any) -> Any:
    """The API server treats a null as an absent field, except inside a free-form field."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    present = {key: part for key, part in value.items() if part is not None}
    return {key: part if key in _FREE_FORM else _without_nulls(part) for key, part in present.items()}


def parse(
    model: type[ModelT],
    raw: Any,
    prefix: FieldPath,
    document: Document | None = None,
    *,
    new: bool = True,
    layout: type[Model] | None = None,
) -> ModelT:
    """The value as a model. Raises BadInput, with one line for each mistake.

    `prefix` leads from the top of the document to the value.
    Set `new` to false for a value that was accepted before, perhaps by an earlier release.
    `layout` is the model that hints are taken from, where `model` leaves a part free-form.
    """
    context = NEW_SPEC if new else None
    try:
        return model.model_validate(_without_nulls(raw), strict=True, by_alias=True, by_name=False, context=context)
    except ValidationError as failure:
        errors = failure.errors()
    lines = []
    for error in errors[:MAX_PROBLEMS]:
        path = (*prefix, *_path_of(error))
        message = f"{_describe_path(path)}: {_explanation(error, layout or model)}"
        lines.append(f"line {document.line(path)}: {message}" if document else message)
    if len(errors) > MAX_PROBLEMS:
        lines[-1] += f" (and {len(errors) - MAX_PROBLEMS:,} more problems)"
    raise BadInput("\n".join(lines))
