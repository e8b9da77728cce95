"""What all spec models share: their base class, their validation rules, and common types such as Duration."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema

from latbench.spec.descriptions import describe_fields

NEW_SPEC = "new spec"
"""The validation context of a spec that is about to be run."""


def is_new(info: ValidationInfo) -> bool:
    """Whether the spec is about to be run.

    A stored spec skips the checks that later releases added, so that it can still be read and cancelled.
    """
    return info.context is NEW_SPEC


class Rule(NamedTuple):
    """One check, written twice: in CEL for the API server, and in Python for `latbench run` and the operator."""

    message: str
    cel: str
    holds: Callable[[Any], bool]

    def check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(self.message)
        return value


def _as_cel(*rules: Rule) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule.cel, "message": rule.message} for rule in rules]}


def _cel_count_of_set(fields: tuple[str, ...]) -> str:
    return " + ".join(f"(has(self.{to_camel(field)}) ? 1 : 0)" for field in fields)


def _count_of_set(model: BaseModel, fields: tuple[str, ...]) -> int:
    return sum(getattr(model, field) is not None for field in fields)


def exactly_one(*fields: str) -> Rule:
    return Rule(
        f"set exactly one of: {', '.join(map(to_camel, fields))}",
        f"{_cel_count_of_set(fields)} == 1",
        lambda model: _count_of_set(model, fields) == 1,
    )


def at_most_one(*fields: str) -> Rule:
    return Rule(
        f"set at most one of: {', '.join(map(to_camel, fields))}",
        f"{_cel_count_of_set(fields)} <= 1",
        lambda model: _count_of_set(model, fields) <= 1,
    )


def needs(field: str, *one_of: str) -> Rule:
    return Rule(
        f"{to_camel(field)} goes only with {' or '.join(map(to_camel, one_of))}",
        " || ".join([f"!has(self.{to_camel(field)})", *(f"has(self.{to_camel(other)})" for other in one_of)]),
        lambda model: getattr(model, field) is None or _count_of_set(model, one_of) > 0,
    )


def unique_names(field: str) -> Rule:
    def holds(model: Any) -> bool:
        names = [item.name for item in getattr(model, field) or [] if item.name]
        return len(names) == len(set(names))

    items = f"self.{to_camel(field)}"
    is_unique = f"!has(a.name) || {items}.exists_one(b, has(b.name) && b.name == a.name)"
    return Rule(f"give each of {to_camel(field)} its own name", f"!has({items}) || {items}.all(a, {is_unique})", holds)


def _add_descriptions_and_rules(schema: dict[str, Any], model: type["Model"]) -> None:
    describe_fields(schema, model)
    if model.rules:
        schema.update(_as_cel(*model.rules))


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        validate_default=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        json_schema_extra=_add_descriptions_and_rules,
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            rule.check(self)
        return self


_NUMBER_AND_UNIT = "([0-9]+(?:[.][0-9]+)?)(ms|s|m|h)"
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION = f"({_NUMBER_AND_UNIT})+"
_MAX_DURATION_CHARACTERS = 24
MAX_DURATION_S = 24 * 3600


class Duration(str):
    """A length of time as Kubernetes spells it, such as 300ms or 1m30s."""

    @property
    def seconds(self) -> float:
        return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_NUMBER_AND_UNIT, self))

    @property
    def ms(self) -> float:
        return round(self.seconds * 1000, 6)

    @classmethod
    def _is_valid(cls, value: object) -> bool:
        start = str(value)[: _MAX_DURATION_CHARACTERS + 1]  # Matching a long text would be slow.
        return bool(re.fullmatch(_DURATION, start)) and cls(value).seconds <= MAX_DURATION_S

    @classmethod
    def __get_pydantic_core_schema__(cls, _type: Any, _handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        rule = Rule(
            "write a duration with its unit, such as 300ms, 30s or 1m30s, of at most 24h",
            f"self.matches('^{_DURATION}$') && duration(self) <= duration('24h')",
            cls._is_valid,
        )
        metadata = {"pydantic_js_extra": _as_cel(rule)}
        text = core_schema.str_schema(max_length=_MAX_DURATION_CHARACTERS, metadata=metadata)
        checked_text = core_schema.no_info_before_validator_function(rule.check, text)
        return core_schema.no_info_after_validator_function(cls, checked_text)


def positive(field: str) -> Rule:
    name = to_camel(field)
    return Rule(
        f"{name} must be longer than 0s",
        f"!has(self.{name}) || !self.{name}.matches('^{_DURATION}$') || duration(self.{name}) > duration('0s')",
        lambda model: getattr(model, field) is None or getattr(model, field).seconds > 0,
    )


NAME_PATTERN = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
Name = Annotated[str, Field(max_length=40, pattern=NAME_PATTERN)]
ObjectName = Annotated[str, Field(max_length=253, pattern=NAME_PATTERN)]
Key = Annotated[str, Field(max_length=253, pattern="^[-._a-zA-Z0-9]+$")]
FreeForm = dict[str, Any]


class KeyRef(Model):
    """One key of a Secret or ConfigMap in the benchmark's namespace."""

    name: ObjectName
    """The object's name."""
    key: Key
    """The key within the object."""
