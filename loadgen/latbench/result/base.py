"""What all result models share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from latbench.spec.descriptions import describe_fields

MAX_TEXT = 1000


def clip(text: str, limit: int = MAX_TEXT) -> str:
    """The text, cut to the limit and without control characters, since it may come from a server."""
    if len(text) <= limit and text.isprintable():
        return text
    shown = "".join(char if char.isprintable() else " " for char in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def rounded(value: float) -> float:
    """To four significant digits, or to a whole number if that has more."""
    return float(round(value) if abs(value) >= 1000 else f"{value:.4g}")


def _to_eight_digits(value: float) -> float:
    return float(f"{value:.8g}")


def _stored_name(field: str) -> str:
    return to_camel(field).replace("e2E", "e2e")  # to_camel takes the 2 for the end of a word.


Text = Annotated[str, AfterValidator(clip)]
Figure = Annotated[float, AfterValidator(_to_eight_digits)]
ShownFigure = Annotated[float, AfterValidator(rounded)]


class Data(BaseModel):
    """A figure with no samples is None here and absent when stored: never zero, never NaN."""

    model_config = ConfigDict(
        alias_generator=_stored_name,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        json_schema_extra=describe_fields,
        defer_build=True,
    )

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
