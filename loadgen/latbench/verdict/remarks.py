"""Facts about how a stage was measured, which every format shows beside its figures."""

from collections.abc import Iterator
from itertools import groupby

from latbench.result.formatting import number
from latbench.result.run import TargetResult
from latbench.result.stage import StageResult

MAX_REPLICA_STEPS = 6


def measurement_remarks(stage: StageResult) -> Iterator[str]:
    if stage.stopped_early and stage.requests.sent:
        yield "stopped early, so the figures are of the requests that had ended"
    elif stage.stopped_early:
        yield "stopped early, before any measured request had ended"
    attempts = stage.discarded_attempts or []
    for count, attempt in enumerate(attempts, 1):
        causes = [problem for problem in attempt.problems if problem.effect == "Invalid"] or attempt.problems
        cause = causes[0].message if causes else "it was invalid"
        yield f"measured {len(attempts) + 1} times; attempt {count} was discarded: {cause}"
    if (output := stage.output_tokens) and output.hidden_mean:
        yield (
            f"{number(output.hidden_mean)} of a reply's {number(output.mean)} output tokens were not streamed, as with"
            " hidden reasoning; they count in cost, and not in TPOT"
        )
    ready = [count for count, _ in groupby(moment.replicas for moment in stage.timeline or []) if count is not None]
    if len(ready) > MAX_REPLICA_STEPS:
        yield f"ready replicas changed during the stage, between {min(ready)} and {max(ready)}"
    elif len(ready) > 1:
        yield f"ready replicas changed during the stage: {' to '.join(map(str, ready))}"


def _metric_gaps(stage: StageResult) -> Iterator[str]:
    if stage.server and stage.server.missing:
        yield f"server metrics are missing: {stage.server.missing}"
    elif stage.server and stage.server.incomplete:
        yield f"server metrics are incomplete: {stage.server.incomplete}"
    if stage.gpu and stage.gpu.missing:
        yield f"GPU metrics are missing: {stage.gpu.missing}"


def _replicas_between_stages(target: TargetResult) -> Iterator[str]:
    last = None
    for stage in target.stages:
        ready = [moment.replicas for moment in stage.timeline or [] if moment.replicas is not None]
        if ready and last is not None and ready[0] != last:
            yield f"{stage.name}: ready replicas changed before the stage: {last} to {ready[0]}"
        last = ready[-1] if ready else last


def by_remark(target: TargetResult, remarks: list[tuple[StageResult, str]]) -> list[str]:
    """Each remark once, led by the stages that it is about."""
    names: dict[str, list[str]] = {}
    for stage, remark in remarks:
        names.setdefault(remark, []).append(stage.name)
    return [
        f"{'every stage' if len(stages) == len(target.stages) > 1 else ', '.join(stages)}: {remark}"
        for remark, stages in names.items()
    ]


def target_remarks(target: TargetResult) -> list[str]:
    remarks = [
        (stage, remark) for stage in target.stages for remark in (*measurement_remarks(stage), *_metric_gaps(stage))
    ]
    return [*by_remark(target, remarks), *_replicas_between_stages(target)]
