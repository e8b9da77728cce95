"""The spec of how long clients wait: between the turns of a conversation, and before they give up."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from latbench.spec.base import Duration, Model, Rule

MAX_GIVE_UP_SHARE = 0.9


class WeightedPause(Model):
    """One time and its share."""

    value: Duration
    """The time, such as 500ms."""
    weight: Annotated[float, Field(gt=0, le=1e9)] = 1
    """Its share, relative to the other weights."""


def has_its_parameters(drawn: Any) -> bool:
    """Whether a distribution has the fields that its kind needs, and no others."""
    given = {field for field in ("mean", "stddev", "values") if getattr(drawn, field) is not None}
    if drawn.distribution == "Uniform":
        return not given and drawn.max is not None
    if drawn.distribution == "Weighted":
        return given == {"values"}
    return given == {"mean", "stddev"}


# A field that is a value or a mapping has no type in the CRD, so the rules of a distribution hold in Python only.
PARAMETERS_RULE = Rule(
    "Uniform takes min and max, Normal and LogNormal take mean and stddev, and Weighted takes values",
    cel="true",
    holds=has_its_parameters,
)


class PauseDistribution(Model):
    """A distribution of times."""

    rules = (
        PARAMETERS_RULE,
        Rule("min must not exceed max", cel="true", holds=lambda times: not times.max or times.min.ms <= times.max.ms),
    )
    distribution: Literal["Uniform", "Normal", "LogNormal", "Weighted"]
    """The kind of distribution."""
    mean: Duration | None = None
    """The mean time, for Normal and LogNormal."""
    stddev: Duration | None = None
    """The standard deviation of the time, for Normal and LogNormal."""
    min: Duration = Duration("0s")
    """The shortest time. Shorter draws are raised to it."""
    max: Duration | None = None
    """The longest time. Longer draws are lowered to it."""
    values: Annotated[list[WeightedPause], Field(min_length=1, max_length=256)] | None = None
    """The times, for Weighted."""


def _pause_form(value: Any) -> str:
    return "<distribution>" if isinstance(value, dict | PauseDistribution) else "<duration>"


Pause = Annotated[
    Annotated[Duration, Tag("<duration>")] | Annotated[PauseDistribution, Tag("<distribution>")],
    Discriminator(_pause_form),
]


class GiveUp(Model):
    """Clients that close their connection if a reply takes too long. Latencies and objectives are of the others."""

    share: Annotated[float, Field(gt=0, le=MAX_GIVE_UP_SHARE)]
    """The share of requests, or of conversations, whose client is impatient, such as 0.1."""
    after: Pause
    """How long such a client waits for a whole reply: a time or a distribution."""
