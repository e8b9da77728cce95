"""Turns the stages as written into the stages as run: with defaults, sweeps expanded, and names."""

from collections import Counter
from collections.abc import Iterator

from latbench.spec.base import MAX_DURATION_S
from latbench.spec.load import MAX_REQUESTS, Load, Stage
from latbench.spec.workload import Images, Shape, Workload

_DEFAULT_CONCURRENCIES = (1, 4, 16)
_DEFAULT_DURATION_S = 30.0
_IMAGE_SWEEPS = {"image_count": ("count",), "image_size": ("width", "height")}


def mean_rate(stage: Stage) -> float:
    rate = stage.rate or 0.0
    return rate if stage.ramp_to is None else (rate + stage.ramp_to) / 2


def length_s(stage: Stage) -> float | None:
    """The measured window's length, or None where it depends on the server's speed."""
    if stage.requests:
        return None if stage.concurrency else stage.requests / mean_rate(stage)
    return stage.duration.seconds if stage.duration else _DEFAULT_DURATION_S


def _expand_sweep(stage: Stage) -> Iterator[Stage]:
    if stage.sweep is None:
        yield stage
        return
    [(field, values)] = stage.sweep.model_dump(by_alias=False, exclude_none=True).items()
    for value in values:
        name = f"{field.removesuffix('_tokens').replace('_', '-')}-{value:.10g}"
        if stage.name:
            name = f"{stage.name}-{name}"
        update = {field: value}
        shape = stage.workload or Shape()
        if field in _IMAGE_SWEEPS:
            images = (shape.images or Images()).model_copy(update=dict.fromkeys(_IMAGE_SWEEPS[field], value))
            update = {"images": images}
        if update.keys() <= Shape.model_fields.keys():
            update = {"workload": shape.model_copy(update=update)}
        yield stage.model_copy(update={**update, "name": name, "sweep": None})


def _default_name(stage: Stage) -> str:
    if stage.concurrency:
        return f"concurrency-{stage.concurrency}"
    if stage.ramp_to is None:
        return f"rate-{stage.rate:g}"
    return f"rate-{stage.rate:g}-to-{stage.ramp_to:g}"


def expand_stages(load: Load) -> list[Stage]:
    """The stages in order. A replay or a search has none until it runs."""
    if load.replay or load.search:
        return []
    stages: list[Stage] = []
    name_uses: Counter[str] = Counter()
    for written in load.stages or [Stage(concurrency=users) for users in _DEFAULT_CONCURRENCIES]:
        for stage in _expand_sweep(written):
            name = stage.name or _default_name(stage)
            while name_uses[name]:  # The second stage of a name becomes name.2.
                name_uses[name] += 1
                name = f"{name}.{name_uses[name]}"
            name_uses[name] = 1
            stages.append(stage.model_copy(update={"name": name}))
    return stages


def _joined_by_ramp(stage: Stage, following: Stage) -> bool:
    if stage.ramp_to is None and following.ramp_to is None:
        return False
    end_rate = stage.rate if stage.ramp_to is None else stage.ramp_to
    return end_rate is not None and end_rate == following.rate


def first_stage_group(stages: list[Stage]) -> list[Stage]:
    """The first stage, and those that a ramp joins to it."""
    size = 1
    while size < len(stages) and _joined_by_ramp(stages[size - 1], stages[size]):
        size += 1
    return stages[:size]


def _usual_turns(workload: Workload, stage: Stage) -> int:
    conversations = [request_class.conversation for request_class in workload.request_classes(stage.workload)]
    return max(conversation.usual_turns if conversation else 1 for conversation in conversations)


def _planned_requests(workload: Workload, stage: Stage) -> int:
    """0 for a concurrency stage with a duration, where the server's speed decides the number."""
    arrivals = stage.requests or round(mean_rate(stage) * (length_s(stage) or 0))
    return arrivals * _usual_turns(workload, stage)


def limit_violations(stages: list[Stage], warmup_s: float, workload: Workload) -> Iterator[str]:
    """A message for each limit that is exceeded.

    Requests are limited for each stage group, because a group's records are held in memory until it ends.
    """
    for stage in stages:
        seconds = length_s(stage) or 0
        if seconds > MAX_DURATION_S:
            yield f"stage {stage.name} would take {seconds / 3600:,.1f}h; the limit is 24h, so shorten it"
    limit = f"the limit is {MAX_REQUESTS:,}, counting every turn"
    while stages:
        stage_group = first_stage_group(stages)
        first = stage_group[0]
        measured = sum(_planned_requests(workload, stage) for stage in stage_group)
        if measured > MAX_REQUESTS:
            joined = ", with the stages that a ramp joins to it," if len(stage_group) > 1 else ""
            yield f"stage {first.name}{joined} would send {measured:,} requests; {limit}, so shorten it"
        warmup = round((first.rate or 0) * warmup_s) * _usual_turns(workload, first)
        if warmup > MAX_REQUESTS:
            yield f"the warm-up of stage {first.name} would send {warmup:,} requests; {limit}, so shorten load.warmup"
        stages = stages[len(stage_group) :]
