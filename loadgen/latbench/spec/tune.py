"""The server settings that the tuner tries."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator

from latbench.redaction import masked_value
from latbench.spec.base import Model
from latbench.spec.workload import ModelName

MAX_CANDIDATES = 200
MAX_SETTINGS = 8
MAX_VALUE_CHARACTERS = 256


def _as_text(value: Any) -> Any:
    """YAML reads 64, 0.9, true and {method: ngram} as other types than text."""
    if value is None:
        raise ValueError("write a value, or false to leave a flag out")
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


Value = Annotated[str, Field(min_length=1, max_length=MAX_VALUE_CHARACTERS), BeforeValidator(_as_text)]
Values = Annotated[list[Value], Field(min_length=1, max_length=MAX_CANDIDATES)]
Flag = Annotated[str, Field(max_length=128, pattern="^--?[A-Za-z][-A-Za-z0-9_.]*$")]
Variable = Annotated[str, Field(max_length=128, pattern="^[A-Za-z_][A-Za-z0-9_]*$")]
Variant = Annotated[ModelName, Field(pattern="^[^-]")]
_ANY_MAPPING = WithJsonSchema({"type": "object", "additionalProperties": True})


class Tune(Model):
    """Searches for the settings with the lowest cost at the objectives. It needs load.search by Rate.

    `tune: {}` tries each split of the GPUs between tensor parallelism and replicas, and the batch limits.
    The fields add to that. Every combination is a candidate, and there may be at most 200.
    """

    args: Annotated[dict[Flag, Values], Field(max_length=MAX_SETTINGS), _ANY_MAPPING] | None = None
    """A list of values for each flag, such as `--kv-cache-dtype: [auto, fp8]`.

    true gives the flag with no value, and false leaves it out. A list for a batch limit or for the tensor parallel
    size replaces the tuner's own.
    """
    env: Annotated[dict[Variable, Values], Field(max_length=MAX_SETTINGS), _ANY_MAPPING] | None = None
    """A list of values for each environment variable."""
    models: Annotated[list[Variant], Field(min_length=1, max_length=16)] | None = None
    """Variants of the model, such as a quantized one. The server's own model is always tried."""

    @field_validator("args", "env")
    @classmethod
    def _refuse_secrets(cls, settings: dict[str, list[str]] | None) -> dict[str, list[str]] | None:
        for name, values in (settings or {}).items():
            if any(masked_value(name, value) != value for value in values):
                raise ValueError(f"the values of {name} would be stored with the result; set a secret outside tune")
        return settings
