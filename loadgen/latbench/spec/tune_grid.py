"""The settings that `tune` varies, with the tuner's own values filled in."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from latbench.engines import ENGINES, Launch
from latbench.spec.tune import Tune

MAX_REPLICAS = 32
_BATCH_SIZES = ("64", "256", "1024")
_BATCH_TOKENS = ("1024", "2048", "8192", "16384")


class Axis(NamedTuple):
    """One setting, and the values to try."""

    kind: Literal["Gpus", "Model", "Flag", "Variable"]
    name: str
    values: tuple[str, ...]
    limit: Literal["max_sequences", "max_step_tokens"] | None = None
    """For a batch limit, its field in a fitted model."""


def flag_name(argument: str) -> str:
    """The flag that an argument starts with. vLLM takes underscores for hyphens."""
    return argument.strip().partition("=")[0].partition(" ")[0].replace("_", "-")


def sets_parallel_sizes(launch: Launch, args: Iterable[str]) -> bool:
    """A configuration file may set them too."""
    flags = {launch.config_flag, *(flag for spellings in launch.parallel_flags.values() for flag in spellings)}
    return any(flag_name(argument) in flags for argument in args)


def _distinct(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


def _gpu_sizes(listed: list[str] | None, gpus: int | None, replicas: int, is_free: bool) -> tuple[str, ...]:
    """A replica never gets more GPUs than the baseline's, so every candidate fits the baseline's nodes."""
    if not (gpus and is_free):
        if listed:
            raise ValueError("tune: to try tensor parallel sizes, set gpus, and give no parallel size in args")
        return ()
    sizes = [size for size in range(gpus, 0, -1) if gpus % size == 0 and replicas * gpus // size <= MAX_REPLICAS]
    if not listed:
        return tuple(str(size) for size in sizes if size == gpus or size.bit_count() == 1)
    if wrong := [value for value in listed if value not in map(str, sizes)]:
        raise ValueError(f"tune: a tensor parallel size of {wrong[0]} does not split gpus; use any of {sizes}")
    return _distinct(listed)


def axes_of(
    tune: Tune, launch: Launch, model: str | None, gpus: int | None, replicas: int, args: list[str]
) -> Iterator[Axis]:
    """Raises ValueError where `tune` does not suit the server."""
    flags = next(engine.flags for engine in ENGINES if engine.launch is launch)
    listed = {flag_name(flag): values for flag, values in (tune.args or {}).items()}
    sizes = [value for flag in launch.parallel_flags["tensor"] for value in listed.pop(flag, [])]
    is_free = not sets_parallel_sizes(launch, [*args, *listed])
    if (values := _gpu_sizes(sizes, gpus, replicas, is_free)) not in ((), (str(gpus),)):
        yield Axis("Gpus", "gpus", values)
    if tune.models:
        if not model:
            raise ValueError("tune.models goes only with model; to vary a copy's model, use a target for each")
        yield Axis("Model", "model", _distinct([model, *tune.models]))
    batch_sizes = _distinct(listed.pop(flags.batch_size, _BATCH_SIZES))
    batch_tokens = _distinct(listed.pop(flags.batch_tokens, _BATCH_TOKENS))
    yield from (Axis("Flag", flag, _distinct(values)) for flag, values in listed.items())
    yield from (Axis("Variable", name, _distinct(values)) for name, values in (tune.env or {}).items())
    for axis in (
        Axis("Flag", flags.batch_size, batch_sizes, "max_sequences"),
        Axis("Flag", flags.batch_tokens, batch_tokens, "max_step_tokens"),
    ):
        # A value such as -1 or 8k is one that only a trial can judge.
        is_count = all(value.isascii() and value.isdecimal() and 0 < int(value) <= 1 << 22 for value in axis.values)
        yield axis if is_count else axis._replace(limit=None)
