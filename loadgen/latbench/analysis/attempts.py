"""Decides whether an invalid stage is measured again."""

from latbench.reasons import ProblemKind
from latbench.result.stage import Problem, StageResult
from latbench.spec.benchmark import BenchmarkSpec

_FAULTS_THAT_WOULD_RECUR = {ProblemKind.NO_REQUESTS, ProblemKind.SHORT_WARMUP}
_SERVER_IN_TROUBLE = (ProblemKind.OVERLOADED, ProblemKind.ERRORS_RAN_AWAY)
_RULES_OUT_A_REPEAT = (
    ProblemKind.WORKER_LOST,
    ProblemKind.TARGET_EVICTED,
    ProblemKind.CLIENT_LIMIT,
    ProblemKind.TIME_LIMIT,
)


def faults_of(stage: StageResult) -> list[Problem]:
    """The problems that make the stage invalid."""
    return [problem for problem in stage.problems if problem.effect == "Invalid"]


def is_worth_repeating(stage: StageResult, spec: BenchmarkSpec) -> bool:
    """Whether another attempt could be valid, and would harm neither the server nor the figures."""
    has_transient_fault = any(fault.kind not in _FAULTS_THAT_WOULD_RECUR for fault in faults_of(stage))
    if not has_transient_fault or stage.has_problem(*_RULES_OUT_A_REPEAT):
        return False
    if spec.load.search:  # It overloads the server on purpose.
        return True
    # The same prompts again would be answered from the prefix cache.
    repeats_prompts = spec.workload.dataset is not None and spec.workload.dataset.verbatim
    return not repeats_prompts and not stage.has_problem(*_SERVER_IN_TROUBLE)
