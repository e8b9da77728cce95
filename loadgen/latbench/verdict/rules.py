"""The rules by which a stage, a target and a whole run pass or fail."""

from collections.abc import Iterator
from typing import NamedTuple

from latbench.latency import LATENCIES
from latbench.reasons import ProblemKind, VerdictReason
from latbench.result.formatting import ObjectiveView, listed, objective_views
from latbench.result.run import Phase, TargetResult, Verdict
from latbench.result.stage import StageResult
from latbench.result.tuning import Tuning
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import TimingTolerance
from latbench.spec.objective import samples_needed
from latbench.verdict.comparability import why_unmeasured
from latbench.verdict.error_advice import error_advice, failed_throughout_warmup
from latbench.verdict.inconclusive import shortfalls

SIMULATED = "Simulated: the server was latbench's simulator, so these figures say nothing about any GPU."


class Cause(NamedTuple):
    """Why something did not pass."""

    reason: str
    """A VerdictReason, a FaultReason or a ProblemKind."""
    message: str


def _describe_miss(stage: StageResult, view: ObjectiveView) -> str:
    objective = view.objective
    limit = f"the limit is {objective.max_ms:g} ms"
    if view.value:
        return f"{view.name} is {view.value} ms; {limit}"
    has_requests = any(part.requests.sent for part in stage.parts if part.name == view.part)
    if not objective.samples and view.part and not has_requests:
        return f"{view.name} is unmeasured, as no request was of that class; raise the stage's duration or requests"
    if problem := why_unmeasured(stage, objective):
        return f"{view.name} is unmeasured, so set the objective on e2e or remove the cause: {problem.message}"
    if not objective.samples and LATENCIES[objective.metric].is_per_session:
        return f"{view.name} is unmeasured, as no conversation ended; raise the stage's duration or requests"
    if not objective.samples:
        return f"{view.name} is unmeasured, as no reply had two tokens; raise workload.outputTokens"
    if LATENCIES[objective.metric].needs_answer and stage.has_problem(ProblemKind.NO_ANSWER):
        return f"{view.name} is unmeasured, as replies ended while reasoning; raise workload.outputTokens"
    return f"{view.name} is missed, as too many requests failed, were not sent or lack this figure; {limit}"


def _error_failure(stage: StageResult, max_error_rate: float) -> Cause | None:
    requests = stage.requests
    counts = f"{requests.failed} of {requests.sent}"
    if requests.sent and not requests.succeeded:
        reason, message = VerdictReason.NOTHING_SUCCEEDED, f"every request failed, {counts}"
    elif requests.too_many_failed(max_error_rate):
        reason = VerdictReason.TOO_MANY_ERRORS
        message = f"{counts} requests failed, over maxErrorRate's {max_error_rate * 100:g}%"
    else:
        return None
    if stage.errors:
        message += f" ({stage.errors[0].kind}: {stage.errors[0].example[:200]})"
    if advice := error_advice(stage):
        message += f"; {advice}"
    return Cause(reason, message)


def stage_failures(stage: StageResult, max_error_rate: float) -> Iterator[Cause]:
    errors = _error_failure(stage, max_error_rate)
    advice = error_advice(stage)
    failing_problems = [problem for problem in stage.problems if problem.effect == "Failed"]
    for problem in failing_problems:
        if problem.kind == ProblemKind.ERRORS_RAN_AWAY and errors:
            # The problem's message also counts warm-up requests. Give only the counts that the tables show.
            yield Cause(problem.kind, f"stopped early (load.abortWhen): {errors.message}")
            errors = None
        elif problem.kind in (ProblemKind.ERRORS_RAN_AWAY, ProblemKind.USERS_STUCK) and advice:
            yield Cause(problem.kind, f"{problem.message}; {advice}")
        else:
            yield Cause(problem.kind, problem.message)
    if errors:
        yield errors
    if stage.requests.succeeded:
        for view in objective_views(stage):
            if view.state == "missed":
                yield Cause(VerdictReason.OBJECTIVE_MISSED, _describe_miss(stage, view))
    elif not stage.requests.sent and not failing_problems:
        yield Cause(VerdictReason.NOTHING_SUCCEEDED, "no request was measured; raise the stage's duration")


def deciding_stages(target: TargetResult) -> list[StageResult]:
    """The stages that the verdict rests on. Of a search's probes, that is only the one at the capacity."""
    stages = [target.capacity_stage] if target.capacity else target.stages
    return [stage for stage in stages if stage and stage.judged and stage.valid]


def _undecided(target: TargetResult) -> Iterator[Cause]:
    for stage in deciding_stages(target):
        for problem in stage.problems:
            if problem.kind == ProblemKind.INCONCLUSIVE:
                yield Cause(VerdictReason.INCONCLUSIVE, f"{target.name}/{stage.name}: {problem.message}")


def _faults(target: TargetResult) -> Iterator[Cause]:
    """What kept the target from being measured correctly."""
    if target.error:
        yield Cause(target.error.reason, f"{target.name}: {target.error.message}")
    # A capacity rests on valid probes alone, and its message says if the load generator was the limit.
    if target.capacity and target.capacity.stage:
        return
    for stage in target.stages:
        attempts = len(stage.discarded_attempts or []) + 1
        repeated = f"invalid in all {attempts} attempts: " if attempts > 1 else ""
        for problem in stage.problems:
            repeats_the_error = target.error and target.error.reason == problem.kind
            if problem.effect == "Invalid" and not repeats_the_error:
                message = f"{target.name}/{stage.name}: {repeated}{problem.message}"
                yield Cause(VerdictReason.INVALID_MEASUREMENT, message)


def target_failures(target: TargetResult, spec: BenchmarkSpec) -> Iterator[Cause]:
    """What the server did wrong."""
    for problem in target.problems:
        if problem.effect == "Failed":
            yield Cause(problem.kind, f"{target.name}: {problem.message}")
    if target.capacity:
        if target.interrupted:
            yield Cause(VerdictReason.SEARCH_INTERRUPTED, f"{target.name}: {target.capacity.message}")
        elif not target.capacity.stage:
            yield Cause(VerdictReason.NO_CAPACITY, f"{target.name}: {target.capacity.message}")
        return
    failures = [
        Cause(cause.reason, f"{target.name}/{stage.name}: {cause.message}")
        for stage in deciding_stages(target)
        for cause in stage_failures(stage, spec.max_error_rate)
    ]
    yield from failures
    if failures and failed_throughout_warmup(target):
        yield Cause(VerdictReason.NOTHING_SUCCEEDED, f"{target.name}: every request failed once the load began")
    if not failures and not any(stage.requests.succeeded for stage in target.stages) and not any(_faults(target)):
        yield Cause(VerdictReason.NOTHING_SUCCEEDED, f"{target.name}: no measured request succeeded")


def server_failures(target: TargetResult, spec: BenchmarkSpec) -> list[Cause]:
    """Its failures without the missed objectives, such as a crash or too many errors."""
    return [cause for cause in target_failures(target, spec) if cause.reason != VerdictReason.OBJECTIVE_MISSED]


def target_passes(target: TargetResult, spec: BenchmarkSpec) -> bool:
    return not any([*_faults(target), *target_failures(target, spec), *_undecided(target)])


def _stage_notes(stage: StageResult) -> Iterator[str]:
    if stage.stopped_early:
        return
    for view in objective_views(stage):
        if view.value and not view.objective.enough_samples:
            needed = samples_needed(view.objective.percentile)
            yield (
                f"{view.name} rests on {view.objective.samples} samples and needs {needed};"
                " raise the stage's duration or requests, or leave both unset"
            )
    if stage.passed and any(stage.goals()):
        yield from (f"the objectives were met, but {each.cause}; {each.advice}" for each in shortfalls(stage))
        if stage.has_problem(ProblemKind.NO_USAGE):
            yield "the objectives were met, but the server counted no tokens, so lengths may be shorter than asked for"


def _tuning_notes(tuning: Tuning) -> Iterator[str]:
    if tuning.winner:
        yield "its figures need the tuned settings, which `latbench show` and the report give"
    if tuning.winner and tuning.agreement and tuning.agreement.differs:
        yield "with the tuned settings its answers differ from the untuned server's; check their quality"
    if not tuning.finished:
        yield "the tuner did not finish, so other settings may rank it higher"


def _notes(spec: BenchmarkSpec, targets: list[TargetResult]) -> Iterator[str]:
    if any(target.setup.simulated for target in targets):
        yield SIMULATED
    tolerance = spec.load.timing_tolerance
    default = TimingTolerance()
    if tolerance.absolute.ms > default.absolute.ms or tolerance.relative > default.relative:
        yield f"load.timingTolerance lets each latency be off by {tolerance.absolute} or {tolerance.relative * 100:g}%"
    for target in targets:
        if target.kept_from:
            yield f"{target.name} was not measured in this run; its figures are from {target.kept_from}"
        if target.tuning:
            yield from (f"{target.name}: {note}" for note in _tuning_notes(target.tuning))
        if target.stages and not any(stage.judged for stage in target.stages):
            yield f"{target.name}: every stage has judge: false, so nothing was judged"
        for stage in deciding_stages(target):
            yield from (f"{target.name}/{stage.name}: {note}" for note in _stage_notes(stage))


def verdict_of(spec: BenchmarkSpec, targets: list[TargetResult], cancelled: bool) -> Verdict:
    faults = [cause for target in targets for cause in _faults(target)]
    # A target that was cancelled before its first stage has not failed.
    started = [target for target in targets if target.stages or not cancelled]
    failures = [cause for target in started for cause in target_failures(target, spec)]
    undecided = [cause for target in targets for cause in _undecided(target)]
    any_target = spec.pass_when == "AnyTarget"
    enough_passed = any_target and any(target.passed for target in targets)
    # Under AnyTarget the run has failed only if no target passed and none might have.
    might_pass = any(any(_undecided(target)) and not any(target_failures(target, spec)) for target in targets)
    surely_failed = bool(failures) and not enough_passed and not (any_target and might_pass)
    judged = [stage for target in targets for stage in target.stages if stage.judged]
    has_objectives = any(any(stage.goals()) for stage in judged)
    phase: Phase
    reason: str
    if cancelled:
        phase, reason = "Cancelled", VerdictReason.CANCELLED
        causes = [Cause(reason, "the run was cancelled; the stages that had finished are kept"), *faults, *failures]
    elif faults:
        phase, reason = "Error", faults[0].reason
        causes = faults + undecided + failures
    elif surely_failed:
        phase, reason = "Failed", failures[0].reason
        causes = failures + undecided
    elif undecided and not enough_passed:
        phase, reason = "Error", VerdictReason.INCONCLUSIVE
        causes = undecided + failures
    else:
        phase = "Passed"
        reason = VerdictReason.OBJECTIVES_MET if has_objectives else VerdictReason.MEASURED
        causes = failures + undecided
    notes = list(_notes(spec, targets))
    if phase == "Error" and enough_passed:
        unmeasured = listed([target.name for target in targets if any(_faults(target))])
        notes.append(f"passWhen: AnyTarget excuses a target that fails, but {unmeasured} could not be measured")
    return Verdict(
        passed=phase == "Passed",
        valid=not faults and reason != VerdictReason.INCONCLUSIVE and any(target.stages for target in targets),
        phase=phase,
        reason=reason,
        reasons=[cause.message for cause in causes],
        notes=notes,
    )
