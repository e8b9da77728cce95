"""Holds stages to their objectives, and gives the verdict."""

from collections.abc import Iterator

from latbench.analysis.percentiles import samples_needed
from latbench.result.run import Phase, TargetResult, Verdict
from latbench.result.stage import ObjectiveOutcome, StageResult
from latbench.result.words import observed, percentile_name
from latbench.spec.benchmark import BenchmarkSpec

Cause = tuple[str, str]
"""A reason in one word, and in a sentence."""
SIMULATED = "Simulated: the server was latbench's simulator, so these figures say nothing about any GPU."


def _objectives(stage: StageResult) -> Iterator[tuple[str, ObjectiveOutcome]]:
    for part, goal in stage.goals():
        yield percentile_name(goal.metric, goal.percentile, part), goal


def stage_failures(stage: StageResult, max_error_rate: float) -> Iterator[Cause]:
    yield from ((problem.kind, problem.message) for problem in stage.problems if problem.effect == "Failed")
    requests = stage.requests
    example = "".join(f" ({error.kind}: {error.example[:200]})" for error in stage.errors[:1])
    if not requests.succeeded:
        if requests.sent or not any(problem.effect == "Failed" for problem in stage.problems):
            yield "NothingSucceeded", f"none of {requests.sent} requests succeeded{example}"
        return
    if requests.too_many_failed(max_error_rate):
        yield (
            "TooManyErrors",
            f"{requests.failed} of {requests.sent} requests failed; the limit is {max_error_rate * 100:g}%{example}",
        )
    for name, goal in _objectives(stage):
        if not goal.met:
            found = "held by a request that failed or lacks it" if goal.observed_ms is None else f"{observed(goal)} ms"
            yield (
                "ObjectiveMissed",
                f"{name} is {found if goal.samples else 'unmeasured'}; the limit is {goal.max_ms:g} ms",
            )


def _faults(target: TargetResult) -> Iterator[Cause]:
    if target.error:
        yield target.error.reason, f"{target.name}: {target.error.message}"
    # A search that outgrows its client says so in its capacity, which then rests on valid probes alone.
    if not (target.capacity and target.capacity.stage):
        for stage in target.stages:
            for problem in stage.problems:
                if problem.effect == "Invalid" and not (target.error and target.error.reason == problem.kind):
                    yield "InvalidMeasurement", f"{target.name}/{stage.name}: {problem.message}"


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
    if not failures and not any(stage.requests.succeeded for stage in target.stages) and not any(_faults(target)):
        yield "NothingSucceeded", f"{target.name}: no measured request succeeded"


def target_passes(target: TargetResult, spec: BenchmarkSpec) -> bool:
    return not any(_faults(target)) and not any(target_failures(target, spec))


def _notes(targets: list[TargetResult]) -> Iterator[str]:
    if any(target.setup.simulated for target in targets):
        yield SIMULATED
    for target in targets:
        if target.stages and not any(stage.judged for stage in target.stages):
            yield f"{target.name}: every stage has judge: false, so nothing was judged"
        for stage in target.stages if not target.capacity else []:
            for name, goal in _objectives(stage):
                if stage.judged and goal.samples and not goal.enough_samples:
                    needed = samples_needed(goal.percentile)
                    yield f"{target.name}/{stage.name}: {name} rests on {goal.samples} samples and needs {needed}"


def verdict_of(spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool) -> Verdict:
    faults = [cause for target in targets for cause in _faults(target)]
    failures = [
        cause for target in targets if target.stages or not cancelled for cause in target_failures(target, spec)
    ]
    enough_passed = spec.pass_when == "AnyTarget" and any(target.passed for target in targets)
    judged = [stage for target in targets for stage in target.stages if stage.judged]
    has_objectives = any(any(stage.goals()) for stage in judged)
    phase: Phase
    if cancelled:
        phase, reason = "Cancelled", "Cancelled"
        faults.insert(0, (reason, "the run was cancelled; the stages that had finished are kept"))
    elif faults:
        phase, reason = "Error", faults[0][0]
    elif failures and not enough_passed:
        phase, reason = "Failed", failures[0][0]
    else:
        phase, reason = "Passed", "ObjectivesMet" if has_objectives else "Measured"
    return Verdict(
        passed=phase == "Passed",
        valid=len(faults) == cancelled and any(target.stages for target in targets),
        phase=phase,
        reason=reason,
        reasons=[message for _, message in faults + failures],
        notes=list(_notes(targets)),
    )
