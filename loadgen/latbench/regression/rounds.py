"""Runs of a benchmark whose baseline is one of its targets: the order of the rounds, and when they end.

In a round, each target is measured once, on the same arrivals. Both drivers follow these functions.
"""

from collections import defaultdict
from typing import NamedTuple

from latbench.latency import LATENCIES
from latbench.reasons import FaultReason
from latbench.regression.findings import is_gated
from latbench.regression.history import Place, StageMetrics, latency_of, metric_of, with_metric
from latbench.regression.pairs import Pair, judge_pairs, looks
from latbench.regression.stage_metrics import StageToJudge, stages_to_judge
from latbench.result.regression import Finding
from latbench.result.run import Tally, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import MIN_ROUNDS
from latbench.verdict.build import build_result
from latbench.verdict.rules import server_failures

MAX_LEFT_OUT = 2
"""Of each target's rounds. One more ends the run."""
_SEEDS = 2**31


class RoundRecord(NamedTuple):
    """What is kept of a target's round, which is far less than its measurements."""

    number: int
    stages: list[StageMetrics]
    """A figure with too few samples for a confidence interval has a value, and no error."""
    passed: bool = True
    left_out: str | None = None
    """Why the round is not compared."""
    has_failed: bool = False
    """Whether it had a fault or a failure that another round would not undo."""
    started: float | None = None
    sent: Tally = Tally()


Records = dict[str, list[RoundRecord]]
"""By target, in the order of the rounds."""
Pairs = dict[tuple[Place, str], list[Pair]]
"""By a candidate's stage and figure."""


def candidates_of(spec: BenchmarkSpec) -> list[str]:
    return [target.name for target in spec.targets if target.name != spec.baseline_target]


def round_order(spec: BenchmarkSpec, number: int) -> list[str]:
    """The baseline goes first in odd rounds and last in even ones, so that a steady drift cancels."""
    names = [str(spec.baseline_target), *candidates_of(spec)]
    return names if number % 2 else names[::-1]


def round_spec(spec: BenchmarkSpec, number: int) -> BenchmarkSpec:
    """Each round has arrivals of its own, so that the answer does not rest on one pattern of them."""
    load = spec.load.model_copy(update={"seed": (spec.load.seed + number - 1) % _SEEDS})
    return spec.model_copy(update={"load": load})


def _all_figures(current: StageToJudge) -> StageMetrics:
    """Also those that a history leaves out, as the other target may have them: estimates, and repeats."""
    values, errors = current.metrics.values | current.estimates, dict(current.metrics.errors)
    for metric, latency in LATENCIES.items():
        if current.stage and current.stage.is_repeat(metric):
            copies = {with_metric(figure, metric): figure for figure in values if metric_of(figure) == latency.repeats}
            values |= {copy: values[figure] for copy, figure in copies.items()}
            errors |= {copy: errors[figure] for copy, figure in copies.items() if figure in errors}
    return current.metrics.model_copy(update={"values": values, "errors": errors})


def record_round(spec: BenchmarkSpec, number: int, measured: TargetResult, was_disrupted: bool = False) -> RoundRecord:
    """`was_disrupted` says that its error, such as an eviction, may not happen again."""
    result = build_result(measured.name, spec, [measured])
    target = result.targets[0]
    to_judge = [current for current in stages_to_judge(result, spec) if current.target.name == target.name]
    # Objectives are judged on the typical round, as one of many is likely to miss by chance.
    failures = server_failures(target, spec)
    lost_a_worker = target.error and target.error.reason == FaultReason.WORKER_LOST
    has_failed = bool(target.error or failures) and not (was_disrupted or lost_a_worker)
    causes = [target.error.message] if target.error else [failure.message for failure in failures]
    causes += [current.why_unusable for current in to_judge if current.why_unusable]
    stages = list(map(_all_figures, to_judge))
    sent = target.totals.everything if target.totals else Tally()
    left_out = next(iter(causes), None)
    return RoundRecord(number, [] if left_out else stages, target.passed, left_out, has_failed, target.started, sent)


def final_round(records: list[RoundRecord]) -> RoundRecord | None:
    """The round of this target that ends the run early, if there is one."""
    left_out = [record for record in records if record.left_out]
    return next((record for record in left_out if record.has_failed), None) or next(iter(left_out[MAX_LEFT_OUT:]), None)


def _only_repeats(pairs: Pairs, place: Place, figure: str) -> bool:
    latency = latency_of(figure)
    original = with_metric(figure, latency.repeats) if latency and latency.repeats else None
    return original is not None and pairs.get((place, original)) == pairs[place, figure]


def pairs_of(spec: BenchmarkSpec, records: Records) -> Pairs:
    """Each gated figure that the baseline has in enough rounds, with the rounds in which the candidate has it too."""
    settings = spec.gate_settings
    baselines: dict[tuple[str, str], dict[int, tuple[float, float]]] = defaultdict(dict)
    for record in records[str(spec.baseline_target)]:
        for metrics in record.stages:
            for figure, error in metrics.errors.items():
                value = metrics.values[figure]
                if is_gated(figure, settings) and value is not None and (value or figure == "errorRate"):
                    baselines[metrics.stage, figure][record.number] = value, error
    pairs: Pairs = {}
    for target in candidates_of(spec):
        own = {(record.number, each.stage): each.values for record in records[target] for each in record.stages}
        for (stage, figure), by_round in baselines.items():
            if len(by_round) >= MIN_ROUNDS:
                pairs[(target, stage), figure] = [
                    Pair(value, own[number, stage][figure], error)
                    for number, (value, error) in by_round.items()
                    if figure in own.get((number, stage), {})
                ]
    return {key: own for key, own in pairs.items() if not _only_repeats(pairs, *key)}


def findings_of_pairs(spec: BenchmarkSpec, pairs: Pairs) -> list[Finding]:
    min_change, test_count = spec.gate_settings.min_change, len(pairs) * len(looks(spec.max_rounds))
    return [
        judge_pairs(place, figure, own, min_change, test_count)
        for (place, figure), own in pairs.items()
        if len(own) >= MIN_ROUNDS
    ]


def is_decided(target: str, pairs: Pairs, findings: list[Finding]) -> bool:
    """Whether one of the candidate's figures has regressed, or all have passed."""
    outcomes = [finding.outcome for finding in findings if finding.target == target]
    expected = sum(place[0] == target for place, _ in pairs)
    return "Regressed" in outcomes or (len(outcomes) == expected > 0 and "Undecided" not in outcomes)


def has_ended(spec: BenchmarkSpec, records: Records) -> bool:
    """Asked after each target's round."""
    if any(map(final_round, records.values())):
        return True
    counts = set(map(len, records.values()))
    if len(counts) > 1 or max(counts) not in looks(spec.max_rounds):
        return False
    pairs = pairs_of(spec, records)
    findings = findings_of_pairs(spec, pairs)
    return max(counts) == spec.max_rounds or all(is_decided(target, pairs, findings) for target in candidates_of(spec))
