"""What all result models share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from latbench.spec.descriptions import describe_fields

MAX_TEXT = 1000


def clip(text: str, limit: int = MAX_TEXT) -> str:
    """Servers' text, cut to size and with nothing in it that a terminal would act on."""
    if len(text) <= limit and text.isprintable():
        return text
    shown = "".join(char if char.isprintable() else " " for char in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


Text = Annotated[str, AfterValidator(clip)]
Figure = Annotated[float, AfterValidator(lambda value: float(f"{value:.8g}"))]


class Data(BaseModel):
    """A figure with no samples is None here and absent when stored: never zero, never NaN."""

    model_config = ConfigDict(
        alias_generator=lambda name: to_camel(name).replace("e2E", "e2e"),
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        json_schema_extra=describe_fields,
        defer_build=True,
    )

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
