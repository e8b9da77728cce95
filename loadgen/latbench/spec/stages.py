"""Turns the stages as written into the stages as run: defaults filled in, sweeps unrolled, each one named."""

from collections import Counter
from collections.abc import Iterator

from latbench.spec.base import LONGEST_S, Duration
from latbench.spec.load import MAX_REQUESTS, Load, Stage
from latbench.spec.workload import Shape, Workload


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
            stages.append(stage.model_copy(update={"name": name}))
    return stages


def _runs_on(stage: Stage, following: Stage) -> bool:
    ends_at = stage.rate if stage.ramp_to is None else stage.ramp_to
    return ends_at is not None and ends_at == following.rate and (stage.ramp_to, following.ramp_to) != (None, None)


def first_stage_group(stages: list[Stage]) -> list[Stage]:
    """The first stage, and those that a ramp joins to it."""
    size = 1
    while size < len(stages) and _runs_on(stages[size - 1], stages[size]):
        size += 1
    return stages[:size]


def _max_turns(workload: Workload, stage: Stage) -> int:
    conversations = [request_class.conversation for request_class in workload.request_classes(stage.workload)]
    return max(conversation.turns if conversation else 1 for conversation in conversations)


def _requests(workload: Workload, stage: Stage) -> int:
    """0 for a timed closed loop, where the server's speed decides."""
    return (stage.requests or round(mean_rate(stage) * (length_s(stage) or 0))) * _max_turns(workload, stage)


def limit_violations(stages: list[Stage], warmup_s: float, workload: Workload) -> Iterator[str]:
    """What is past a limit. Requests are limited for each stage group, whose records are held until it ends."""
    limit = f"the limit is {MAX_REQUESTS:,}, counting every turn"
    for stage in stages:
        if (seconds := length_s(stage) or 0) > LONGEST_S:
            yield f"stage {stage.name} would take {seconds / 3600:,.1f}h; the limit is 24h, so shorten it"
    while stages:
        stage_group = first_stage_group(stages)
        first, stages = stage_group[0], stages[len(stage_group) :]
        if (count := sum(_requests(workload, stage) for stage in stage_group)) > MAX_REQUESTS:
            joined = ", with the stages that a ramp joins to it," * (len(stage_group) > 1)
            yield f"stage {first.name}{joined} would send {count:,} requests; {limit}, so shorten it"
        if (count := round((first.rate or 0) * warmup_s) * _max_turns(workload, first)) > MAX_REQUESTS:
            yield f"the warm-up of stage {first.name} would send {count:,} requests; {limit}, so shorten load.warmup"
