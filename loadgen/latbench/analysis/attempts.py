"""When an invalid stage is measured again."""

from latbench.result.stage import Problem, StageResult
from latbench.spec.benchmark import BenchmarkSpec

_LASTING_FAULTS = {"NoRequests", "ShortWarmup"}
_SERVER_IN_DISTRESS = {"Overloaded", "ErrorsRanAway"}
_RULES_OUT_A_REPEAT = {"WorkerLost", "TargetEvicted", "ClientLimit", "TimeLimit"}


def faults_of(stage: StageResult) -> list[Problem]:
    return [problem for problem in stage.problems if problem.effect == "Invalid"]


def is_worth_repeating(stage: StageResult, spec: BenchmarkSpec) -> bool:
    """Whether another attempt could be valid, and would harm neither the server nor the figures."""
    kinds = {problem.kind for problem in stage.problems}
    if kinds & _RULES_OUT_A_REPEAT or {fault.kind for fault in faults_of(stage)} <= _LASTING_FAULTS:
        return False
    if spec.load.search:  # It overloads the server on purpose.
        return True
    # The same prompts again would be answered from the prefix cache.
    repeats_prompts = spec.workload.dataset is not None and spec.workload.dataset.verbatim
    return not repeats_prompts and not kinds & _SERVER_IN_DISTRESS
