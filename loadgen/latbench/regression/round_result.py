"""Builds the result of a run whose baseline is one of its targets."""

from collections.abc import Callable, Iterator
from statistics import fmean

from latbench.regression.changes import changes_between, recorded_setup
from latbench.regression.conditions import judged_stage_names
from latbench.regression.findings import lacks_latency, largest_first
from latbench.regression.formatting import describe_change, describe_finding, label, listed
from latbench.regression.gate import apply_to_verdict
from latbench.regression.history import latency_of
from latbench.regression.pairs import looks
from latbench.regression.rounds import (
    Pairs,
    Records,
    RoundRecord,
    candidates_of,
    final_round,
    findings_of_pairs,
    is_decided,
    pairs_of,
)
from latbench.regression.unjudged import NO_LATENCY
from latbench.result.formatting import counted
from latbench.result.regression import Change, Finding, Regression, Round, Unjudged
from latbench.result.run import Result, Tally, TargetResult, Totals
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import MIN_ROUNDS
from latbench.verdict.build import build_result

_NOTEWORTHY_LIMIT_FACTOR = 1.1


def _typical_round(spec: BenchmarkSpec, records: Records) -> int | None:
    """The middle one of the whole rounds, by missed objectives and then by the candidates' median time to last token.

    So objectives that were missed in half the rounds are missed in this one.
    """
    ranks = {}
    for together in zip(*records.values(), strict=False):
        if not any(record.left_out for record in together):
            times_ms = [sum(metrics.values.get("e2e.p50") or 0 for metrics in record.stages) for record in together]
            baseline_ms = times_ms[list(records).index(str(spec.baseline_target))]
            missed = sum(not record.passed for record in together)
            ranks[together[0].number] = missed, fmean(times_ms) / (baseline_ms or 1)
    return sorted(ranks, key=ranks.__getitem__)[len(ranks) // 2] if ranks else None


def _with_rounds(target: TargetResult, records: list[RoundRecord], shown: int) -> TargetResult:
    rounds = [
        Round(
            number=record.number,
            started=record.started,
            passed=record.passed,
            shown=record.number == shown,
            left_out=record.left_out,
            figures={metrics.stage: metrics.values for metrics in record.stages},
        )
        for record in records
    ]
    others = sum((record.sent for record in records if record.number != shown), Tally())
    totals = (target.totals or Totals()).model_copy(update={"other_rounds": others})
    return target.model_copy(update={"rounds": rounds, "totals": totals})


def _changes(spec: BenchmarkSpec, targets: list[TargetResult]) -> list[Change]:
    """How each candidate's set-up differs from the baseline's."""
    setups = {target.name: recorded_setup(target.setup, None) for target in targets}
    before = setups.get(str(spec.baseline_target), {})
    return [change for name, setup in setups.items() for change in changes_between(name, before, setup)]


def _why_cut_short(spec: BenchmarkSpec, records: Records) -> str | None:
    for target, own in records.items():
        if last := final_round(own):
            # A fault or a failure is among the verdict's reasons already.
            why = "" if last.has_failed else f", the third that could not be compared: {last.left_out}"
            return f"the run ended in round {last.number} of {target}{why}"
    count = min(map(len, records.values()))
    return f"the run ended after {counted(count, 'round')}" if count < spec.max_rounds else None


def _why_undecided(findings: list[Finding], missing: list[str]) -> str:
    """Of a stage that had all its rounds."""
    if not (undecided := largest_first([finding for finding in findings if finding.outcome == "Undecided"])):
        what = listed(list(map(label, missing))) or "a gated figure"
        return f"fewer than {MIN_ROUNDS} rounds of both have {what}; make the stage longer, or edit gate"
    worst, *rest = undecided
    more = f", and {counted(len(rest), 'more figure')}," if rest else ""
    return (
        f"after {worst.runs} rounds, {describe_finding(worst)}{more} may or may not be a regression;"
        " make the stage longer, or raise baseline.maxRounds or gate.minChange"
    )


def _unjudged(spec: BenchmarkSpec, records: Records, target: str, pairs: Pairs, own: list[Finding]) -> list[Unjudged]:
    """Why the candidate has neither passed nor regressed, stage by stage."""
    passed = {(finding.stage, finding.figure) for finding in own if finding.outcome != "Undecided"}
    figures: dict[str, list[str]] = {}
    for (name, stage), figure in pairs:
        if name == target and (stage, figure) not in passed:
            figures.setdefault(stage, []).append(figure)
    cut_short, unjudged = _why_cut_short(spec, records), []
    for stage, names in (figures or {stage: [] for stage in judged_stage_names(spec)}).items():
        why = cut_short or _why_undecided([finding for finding in own if finding.stage == stage], names)
        where = target if cut_short else f"{target}/{stage}"
        cause = f"Cannot tell whether {where} is worse than {spec.baseline_target}: {why}"
        unjudged.append(Unjudged(target=target, stage=stage, figures=names, cause=cause))
    return unjudged


def _stages_without_latency(spec: BenchmarkSpec, target: str, own: list[Finding]) -> Iterator[Unjudged]:
    for stage in dict.fromkeys(finding.stage for finding in own):
        if lacks_latency((finding.figure for finding in own if finding.stage == stage), spec.gate_settings):
            cause = f"Cannot tell whether {target}/{stage} is worse than {spec.baseline_target}: {NO_LATENCY}"
            yield Unjudged(target=target, stage=stage, figures=[], cause=cause)


def _notes_on_missing_percentiles(spec: BenchmarkSpec, findings: list[Finding]) -> Iterator[str]:
    per_request = [each for each in findings if (latency := latency_of(each.figure)) and not latency.is_pooled]
    for stage in dict.fromkeys(finding.stage for finding in per_request):
        compared = {finding.figure.partition(".")[2] for finding in per_request if finding.stage == stage}
        if missing := [f"p{each}" for each in spec.gate_settings.percentiles if f"p{each}" not in compared]:
            yield f"The stage {stage} has too few requests to compare their {listed(missing)}."


def _sentence(spec: BenchmarkSpec, findings: list[Finding], changes: list[Change]) -> str:
    """About one candidate's findings, led by the largest."""
    worst, *rest = largest_first(findings)
    more = f", and {counted(len(rest), 'more figure')}" if rest else ""
    causes = ", ".join(describe_change(change) for change in changes if change.target == worst.target)
    where = f"on {worst.target}/{worst.stage} against {spec.baseline_target} in {worst.runs} rounds"
    return f"{describe_finding(worst)} {where}{more}" + (f"; {causes}" if causes else "")


def _notes(spec: BenchmarkSpec, result: Result, findings: list[Finding]) -> Iterator[str]:
    for target in result.targets:
        rounds = target.rounds or []
        compared = [each for each in rounds if not each.left_out]
        for each in rounds:
            if each.left_out and not each.shown:
                yield f"Round {each.number} of {target.name} is left out: {each.left_out}"
        if missed := sum(not each.passed for each in compared):
            yield f"{target.name} did not meet the objectives in {missed} of {counted(len(compared), 'round')}."
    shown = {target.name: each.number for target in result.targets for each in target.rounds or [] if each.shown}
    if all(len(target.rounds or []) < 2 for target in result.targets):
        return
    if len(set(shown.values())) == 1:
        yield f"The stages' own figures, and the objectives, are those of round {max(shown.values())}."
    else:
        yield f"The stages' own figures are those of {', '.join(f'round {n} of {name}' for name, n in shown.items())}."
    noteworthy = _NOTEWORTHY_LIMIT_FACTOR * spec.gate_settings.min_change
    latencies = [each for each in findings if ".p" in each.figure]
    if coarse := {label(f.figure): limit for f in latencies if (limit := f.high / f.baseline - 1) > noteworthy}:
        yield (
            f"The limit is above gate.minChange, up to {max(coarse.values()):+.0%}, for {listed(list(coarse))}:"
            " these rest on few requests, or are very short times. Longer stages lower a tail's limit."
        )
    machines = {(target.setup.gpu_product, *(target.setup.nodes or [])) for target in result.targets}
    if len(machines) > 1 and all(target.setup.nodes for target in result.targets):
        yield "The targets ran on different nodes, so a difference between the nodes counts as one between the targets."


def _compare(spec: BenchmarkSpec, records: Records, result: Result) -> Regression:
    pairs = pairs_of(spec, records)
    findings, changes = findings_of_pairs(spec, pairs), _changes(spec, result.targets)
    # Only the planned looks keep to the error rates, so a run that was cut short passes nothing.
    count = min(map(len, records.values()))
    is_whole = count in looks(spec.max_rounds) and not any(map(final_round, records.values()))
    reasons, improvements, unjudged = [], [], []
    for target in candidates_of(spec):
        own = [finding for finding in findings if finding.target == target]
        if regressed := [finding for finding in own if finding.outcome == "Regressed"]:
            reasons.append(_sentence(spec, regressed, changes))
        elif not (is_whole and is_decided(target, pairs, findings)):
            unjudged += _unjudged(spec, records, target, pairs, own)
        elif without_latency := list(_stages_without_latency(spec, target, own)):
            unjudged += without_latency
        elif improved := [finding for finding in own if finding.outcome == "Improved"]:
            improvements.append(f"Improved: {_sentence(spec, improved, changes)}")
    all_clear = (
        f"No regression against {spec.baseline_target} in {counted(len(findings), 'figure')} over {count} rounds"
    )
    regression = Regression(
        outcome="Regressed" if reasons else "Improved" if improvements else "Unchanged",
        summary=[*reasons, *(each.cause for each in unjudged), *improvements, all_clear][0],
        reasons=[*reasons, *dict.fromkeys(each.cause for each in unjudged)],
        notes=[*improvements, *_notes(spec, result, findings), *_notes_on_missing_percentiles(spec, findings)],
        changes=changes,
        findings=findings,
        unjudged=unjudged or None,
    )
    if unjudged and not reasons:
        regression.outcome = "Incomplete" if findings else "NotCompared"
    return regression


def _as_cancelled(last: RoundRecord) -> RoundRecord:
    """A round that was cut short has not failed."""
    return last._replace(has_failed=False, left_out="the run was cancelled") if last.has_failed else last


def result_of_rounds(
    name: str, spec: BenchmarkSpec, records: Records, measured: Callable[[str, int], TargetResult], cancelled: bool
) -> Result:
    """`measured` gives a target's measurements in a round, with its spend over all rounds."""
    if cancelled:
        records = {target: own[:-1] + list(map(_as_cancelled, own[-1:])) for target, own in records.items()}
    typical, targets = _typical_round(spec, records), []
    for target, own in records.items():
        if own:
            final = final_round(own)
            shown = final.number if final else typical or own[-1].number
            targets.append(_with_rounds(measured(target, shown), own, shown))
    result = build_result(name, spec, targets, cancelled)
    return apply_to_verdict(result, _compare(spec, records, result), required=True)
