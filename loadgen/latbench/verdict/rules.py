"""Holds stages to their objectives, and gives the verdict."""

from collections.abc import Iterator

from latbench.result.formatting import INCONCLUSIVE, ObjectiveView, objective_views
from latbench.result.run import Phase, TargetResult, Verdict
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import TimingTolerance
from latbench.spec.objective import samples_needed
from latbench.verdict.comparability import why_unmeasured
from latbench.verdict.error_advice import error_cure, failed_throughout_warmup
from latbench.verdict.inconclusive import shortfalls

Cause = tuple[str, str]
"""A reason in one word, and in a sentence."""
SIMULATED = "Simulated: the server was latbench's simulator, so these figures say nothing about any GPU."


def _describe_miss(stage: StageResult, view: ObjectiveView) -> str:
    goal, limit = view.goal, f"the limit is {view.goal.max_ms:g} ms"
    if view.value:
        return f"{view.name} is {view.value} ms; {limit}"
    if not goal.samples and view.part and not any(part.requests.sent for part in stage.parts if part.name == view.part):
        return f"{view.name} is unmeasured, as no request was of that class; raise the stage's duration or requests"
    if problem := why_unmeasured(stage, goal):
        return f"{view.name} is unmeasured, so set the objective on e2e or remove the cause: {problem.message}"
    if not goal.samples:
        return f"{view.name} is unmeasured, as no reply had two tokens; raise workload.outputTokens"
    if goal.metric == "ttfo" and any(problem.kind == "NoAnswer" for problem in stage.problems):
        return f"{view.name} is unmeasured, as replies ended while reasoning; raise workload.outputTokens"
    return f"{view.name} is missed, as too many requests failed, were not sent or lack this figure; {limit}"


def _error_failure(stage: StageResult, max_error_rate: float) -> Cause | None:
    requests = stage.requests
    example = "".join(f" ({error.kind}: {error.example[:200]})" for error in stage.errors[:1])
    cure = f"; {advice}" if (advice := error_cure(stage)) else ""
    if requests.sent and not requests.succeeded:
        return "NothingSucceeded", f"every request failed, {requests.failed} of {requests.sent}{example}{cure}"
    if requests.too_many_failed(max_error_rate):
        limit = f"over maxErrorRate's {max_error_rate * 100:g}%"
        return "TooManyErrors", f"{requests.failed} of {requests.sent} requests failed, {limit}{example}{cure}"
    return None


def stage_failures(stage: StageResult, max_error_rate: float) -> Iterator[Cause]:
    errors = _error_failure(stage, max_error_rate)
    stops = [problem for problem in stage.problems if problem.effect == "Failed"]
    for problem in stops:
        if problem.kind == "ErrorsRanAway" and errors:
            # The stop counted the warm-up's requests too. Give only the counts that the tables have.
            yield problem.kind, f"stopped early (load.abortWhen): {errors[1]}"
            errors = None
        elif problem.kind in ("ErrorsRanAway", "UsersStuck") and (cure := error_cure(stage)):
            yield problem.kind, f"{problem.message}; {cure}"
        else:
            yield problem.kind, problem.message
    if errors:
        yield errors
    if stage.requests.succeeded:
        missed = [view for view in objective_views(stage) if view.state == "missed"]
        yield from (("ObjectiveMissed", _describe_miss(stage, view)) for view in missed)
    elif not stage.requests.sent and not stops:
        yield "NothingSucceeded", "no request was measured; raise the stage's duration"


def _deciding_stages(target: TargetResult) -> list[StageResult]:
    """A search's other probes are meant to fail, or to be brief."""
    stages = list(filter(None, [target.capacity_stage])) if target.capacity else target.stages
    return [stage for stage in stages if stage.judged and stage.valid]


def _undecided(target: TargetResult) -> Iterator[Cause]:
    for stage in _deciding_stages(target):
        for problem in stage.problems:
            if problem.kind == INCONCLUSIVE:
                yield INCONCLUSIVE, f"{target.name}/{stage.name}: {problem.message}"


def _faults(target: TargetResult) -> Iterator[Cause]:
    if target.error:
        yield target.error.reason, f"{target.name}: {target.error.message}"
    # A search that outgrows its client says so in its capacity, which then rests on valid probes alone.
    if not (target.capacity and target.capacity.stage):
        for stage in target.stages:
            for problem in stage.problems:
                if problem.effect == "Invalid" and not (target.error and target.error.reason == problem.kind):
                    attempts = len(stage.discarded_attempts or []) + 1
                    repeated = f"invalid in all {attempts} attempts: " if attempts > 1 else ""
                    yield "InvalidMeasurement", f"{target.name}/{stage.name}: {repeated}{problem.message}"


def target_failures(target: TargetResult, spec: BenchmarkSpec) -> Iterator[Cause]:
    for problem in target.problems:
        if problem.effect == "Failed":
            yield problem.kind, f"{target.name}: {problem.message}"
    if target.capacity:
        if target.interrupted:
            yield "SearchInterrupted", f"{target.name}: {target.capacity.message}"
        elif not target.capacity.stage:
            yield "NoCapacity", f"{target.name}: {target.capacity.message}"
        return
    judged = [stage for stage in target.stages if stage.judged and stage.valid]
    failures = [(stage, cause) for stage in judged for cause in stage_failures(stage, spec.max_error_rate)]
    yield from ((reason, f"{target.name}/{stage.name}: {message}") for stage, (reason, message) in failures)
    if failures and failed_throughout_warmup(target):
        yield "NothingSucceeded", f"{target.name}: every request failed once the load began"
    if not failures and not any(stage.requests.succeeded for stage in target.stages) and not any(_faults(target)):
        yield "NothingSucceeded", f"{target.name}: no measured request succeeded"


def target_passes(target: TargetResult, spec: BenchmarkSpec) -> bool:
    return not any([*_faults(target), *target_failures(target, spec), *_undecided(target)])


def _stage_notes(stage: StageResult) -> Iterator[str]:
    if stage.stopped_early:
        return
    for view in objective_views(stage):
        if view.value and not view.goal.enough_samples:
            yield (
                f"{view.name} rests on {view.goal.samples} samples and needs {samples_needed(view.goal.percentile)};"
                " raise the stage's duration or requests, or leave both unset"
            )
    if stage.passed and any(stage.goals()):
        yield from (f"the objectives were met, but {each.cause}; {each.cure}" for each in shortfalls(stage))
        if any(problem.kind == "NoUsage" for problem in stage.problems):
            yield "the objectives were met, but the server counted no tokens, so lengths may be shorter than asked for"


def _notes(spec: BenchmarkSpec, targets: list[TargetResult]) -> Iterator[str]:
    if any(target.setup.simulated for target in targets):
        yield SIMULATED
    tolerance, default = spec.load.timing_tolerance, TimingTolerance()
    if tolerance.absolute.ms > default.absolute.ms or tolerance.relative > default.relative:
        yield f"load.timingTolerance lets each latency be off by {tolerance.absolute} or {tolerance.relative * 100:g}%"
    for target in targets:
        if target.stages and not any(stage.judged for stage in target.stages):
            yield f"{target.name}: every stage has judge: false, so nothing was judged"
        for stage in _deciding_stages(target):
            yield from (f"{target.name}/{stage.name}: {note}" for note in _stage_notes(stage))


def verdict_of(spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool) -> Verdict:
    faults = [cause for target in targets for cause in _faults(target)]
    failures = [
        cause for target in targets if target.stages or not cancelled for cause in target_failures(target, spec)
    ]
    undecided = [cause for target in targets for cause in _undecided(target)]
    any_target = spec.pass_when == "AnyTarget"
    enough_passed = any_target and any(target.passed for target in targets)
    # Under AnyTarget the run has failed only if no target passed and none might have.
    might_pass = any(any(_undecided(target)) and not any(target_failures(target, spec)) for target in targets)
    surely_failed = bool(failures) and not enough_passed and not (any_target and might_pass)
    judged = [stage for target in targets for stage in target.stages if stage.judged]
    has_objectives = any(any(stage.goals()) for stage in judged)
    phase: Phase
    if cancelled:
        phase, reason = "Cancelled", "Cancelled"
        causes = [(reason, "the run was cancelled; the stages that had finished are kept"), *faults, *failures]
    elif faults:
        phase, reason, causes = "Error", faults[0][0], faults + undecided + failures
    elif surely_failed:
        phase, reason, causes = "Failed", failures[0][0], failures + undecided
    elif undecided and not enough_passed:
        phase, reason, causes = "Error", INCONCLUSIVE, undecided + failures
    else:
        phase, reason, causes = "Passed", "ObjectivesMet" if has_objectives else "Measured", failures + undecided
    return Verdict(
        passed=phase == "Passed",
        valid=not faults and reason != INCONCLUSIVE and any(target.stages for target in targets),
        phase=phase,
        reason=reason,
        reasons=[message for _, message in causes],
        notes=list(_notes(spec, targets)),
    )
