"""Renders a result as Markdown, for a pull request or a CI job's page."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from textwrap import indent

from latbench.latency import HEADLINE_METRICS, LATENCIES, SESSION_METRICS
from latbench.regression.formatting import describe_baseline
from latbench.report import ranking
from latbench.report.conditions import conditions
from latbench.report.remarks import comparison_remarks, remark_lines, spelled_out, target_remarks
from latbench.report.tables import MAX_FINDINGS, finding_texts, ordered_findings
from latbench.report.tuning import TuningView, tuning_views
from latbench.result.cost import Comparison
from latbench.result.formatting import (
    describe_successes,
    gated_outcome,
    listed_stages,
    number,
    objective_name,
    objective_views,
    percentiles,
    token_cost_heading,
    work_rates,
)
from latbench.result.regression import Regression
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.workload import POOLING_APIS
from latbench.verdict.budget import describe_spend
from latbench.verdict.diagnosis import explain

# Markup, and what would become a link or an emoji.
_SPECIAL = re.compile(r"[\\`*_\[\]|~#$]|:(?=\S)|(?<=www)\.|^[-+=](?!\d)|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def _escaped(text: str) -> str:
    escaped = escape(_SPECIAL.sub(r"\\\g<0>", text.strip()), quote=False)
    # GitHub and GitLab look for mentions after rendering, so only an invisible word joiner prevents one.
    return re.sub(r"[@#]", r"\g<0>&NoBreak;", escaped)


def _table(rows: list[dict[str, str]]) -> str:
    """A row maps headings to cells. Columns that are empty in every row are left out."""
    if not rows:
        return ""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [[_escaped(heading) for heading in headings], ["---"] * len(headings)]
    lines += [[_escaped(row[heading]) for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_escaped(item)}" for item in items)


def _stage_cells(stage: StageResult, outcome: str, currency: str | None, is_pooling: bool) -> dict[str, str]:
    latencies = {}
    for metric in (*HEADLINE_METRICS, *SESSION_METRICS):
        latencies[f"{LATENCIES[metric].label} p50 / p95 / p99 ms"] = percentiles(stage.latency(metric), " / ")
    return {
        "Stage": stage.name,
        "Outcome": outcome,
        "Succeeded": describe_successes(stage.requests),
        **latencies,
        "Requests/s": number(stage.requests_per_second),
        **work_rates(stage, is_pooling),
        "Goodput/s": number(stage.goodput_per_second),
        token_cost_heading(is_pooling, currency): number(stage.cost.per_million_tokens if stage.cost else None),
    }


def _target(result: Result, target: TargetResult) -> Iterator[str]:
    setup = target.setup
    yield f"## {_escaped(target.name)}"
    server = " ".join(filter(None, [setup.server, setup.server_version]))
    about = [setup.model, server, setup.image, setup.gpu_product]
    if setup.simulated:
        about.append("a simulation that describes no GPU")
    yield _escaped(", ".join(filter(None, about)))
    yield _table(
        [
            _stage_cells(stage, gated_outcome(result, target, stage), result.currency, setup.api in POOLING_APIS)
            for stage in listed_stages(target)
        ]
    )
    yield _table(
        [
            {
                "Stage": stage.name,
                "Class": view.part or "",
                "Objective": objective_name(view.objective),
                "Outcome": view.text,
            }
            for stage in target.stages
            if not target.capacity or stage.name == target.capacity.stage
            for view in objective_views(stage)
        ]
    )
    yield _list([*explain(target), *remark_lines(target, target_remarks(target))])


def _tuning(tuned: TuningView) -> Iterator[str]:
    yield "### Tuning"
    yield _list(tuned.lines())
    for place, text in tuned.settings_to_paste().items():
        yield f"{_escaped(place)}:"
        yield indent(text, "    ")  # Unlike a fence, no text can end an indented block.


def _comparison(result: Result, comparison: Comparison) -> Iterator[str]:
    spec = BenchmarkSpec.model_validate(result.spec)
    yield "## Recommendation"
    yield _escaped(comparison.recommendation)
    yield _table(ranking.text_rows(spec, comparison))
    lines = [*ranking.explanations(comparison), ranking.cheapest_at_other_loads(comparison)]
    lines += [f"{heading}: {text}" for heading, text in conditions(spec, result.targets, comparison).items()]
    yield _list([*filter(None, lines), *comparison_remarks(comparison)])


def _regression(regression: Regression) -> Iterator[str]:
    yield "## Against the baseline"
    yield _escaped(regression.summary)
    yield _escaped(describe_baseline(regression))
    findings = ordered_findings(regression)
    yield _table([finding_texts(finding) for finding in findings[:MAX_FINDINGS]])
    if len(findings) > MAX_FINDINGS:
        yield f"result.json has {len(findings) - MAX_FINDINGS} more."


def render_markdown(result: Result) -> str:
    verdict = result.verdict
    blocks = [
        f"# {_escaped(result.name)}: {verdict.phase} ({_escaped(verdict.reason)})",
        _list(verdict.reasons + verdict.notes),
    ]
    if result.comparison:
        blocks += _comparison(result, result.comparison)
    if result.spend:
        blocks.append(_escaped(describe_spend(result.spend, result.currency)))
    if result.regression:
        blocks += _regression(result.regression)
    tunings = tuning_views(result)
    for target in result.targets:
        blocks += _target(result, target)
        if target.name in tunings:
            blocks += _tuning(tunings[target.name])
    blocks.append(_escaped(spelled_out(HEADLINE_METRICS)))
    return "\n\n".join(filter(None, blocks)) + "\n"
