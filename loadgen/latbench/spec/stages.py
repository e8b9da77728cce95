"""Turns the stages as written into the stages as run: defaults filled in, sweeps unrolled, each one named."""

from collections import Counter
from collections.abc import Iterator

from latbench.spec.base import LONGEST_S, Duration
from latbench.spec.load import MOST_REQUESTS, Load, Stage
from latbench.spec.workload import Shape


def mean_rate(stage: Stage) -> float:
    rate = stage.rate or 0.0
    return rate if stage.ramp_to is None else (rate + stage.ramp_to) / 2


def length_s(stage: Stage) -> float | None:
    """The measured window's length, or None where it depends on the server's speed."""
    if stage.requests:
        return None if stage.concurrency else stage.requests / mean_rate(stage)
    return (stage.duration or Duration("30s")).seconds


def _unroll(stage: Stage) -> Iterator[Stage]:
    if stage.sweep is None:
        yield stage
        return
    [(field, values)] = [(field, values) for field, values in stage.sweep if values]
    for value in values:
        name = "-".join(filter(None, [stage.name, field.removesuffix("_tokens"), f"{value:.10g}"]))
        change = {field: value}
        if field in Shape.model_fields:
            change = {"workload": (stage.workload or Shape()).model_copy(update=change)}
        yield stage.model_copy(update={**change, "name": name, "sweep": None})


def _load_name(stage: Stage) -> str:
    if stage.concurrency:
        return f"concurrency-{stage.concurrency}"
    return f"rate-{stage.rate:g}" + ("" if stage.ramp_to is None else f"-to-{stage.ramp_to:g}")


def expand_stages(load: Load) -> list[Stage]:
    """The stages in order. A replay or a search has none until it runs."""
    if load.replay or load.search:
        return []
    stages: list[Stage] = []
    taken: Counter[str] = Counter()
    for written in load.stages or [Stage(concurrency=users) for users in (1, 4, 16)]:
        for stage in _unroll(written):
            name = stage.name or _load_name(stage)
            while taken[name]:
                taken[name] += 1
                name = f"{name}.{taken[name]}"
            taken[name] = 1
            seconds = length_s(stage) or 0
            if seconds > LONGEST_S or seconds * mean_rate(stage) > MOST_REQUESTS:
                raise ValueError(f"stage {name}: the limit is 24h and {MOST_REQUESTS:,} requests; shorten it")
            stages.append(stage.model_copy(update={"name": name}))
    return stages
