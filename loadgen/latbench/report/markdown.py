"""A summary for a pull request or a CI job's page."""

import re
from collections.abc import Iterable, Iterator
from html import escape

from latbench.regression.formatting import describe_outcome, finding_cells, label
from latbench.result.cost import Comparison
from latbench.result.formatting import (
    USUAL_METRICS,
    describe_failure,
    describe_successes,
    gated_outcome,
    number,
    objective_name,
    objective_views,
    percentiles,
)
from latbench.result.regression import Regression
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult
from latbench.verdict.diagnosis import explain
from latbench.verdict.remarks import target_remarks

MAX_FINDINGS = 100
# Markup, and what would become a link or an emoji.
_ACTIVE = re.compile(r"[\\`*_\[\]|~#$]|:(?=\S)|(?<=www)\.|^[-+=](?!\d)|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def _text(text: str) -> str:
    escaped = escape(_ACTIVE.sub(r"\\\g<0>", text.strip()), quote=False)
    # Forges find mentions after rendering, so only a word joiner stops one.
    return re.sub(r"[@#]", r"\g<0>&NoBreak;", escaped)


def _table(rows: list[dict[str, str]]) -> str:
    """A row maps headings to cells. Columns that are empty in every row are left out."""
    columns = [column for column in zip(*rows[:1], *(row.values() for row in rows), strict=True) if any(column[1:])]
    lines = [" | ".join(map(_text, row)) for row in zip(*columns, strict=True)]
    return (
        "\n".join(f"| {line} |" for line in [lines[0], " | ".join(["---"] * len(columns)), *lines[1:]]) if lines else ""
    )


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _stage_cells(stage: StageResult, outcome: str) -> dict[str, str]:
    latencies = {
        f"{metric.upper()} p50 / p95 / p99 ms": percentiles(stage.latency(metric), " / ") for metric in USUAL_METRICS
    }
    return {
        "Stage": stage.name,
        "Outcome": outcome,
        "Succeeded": describe_successes(stage.requests),
        **latencies,
        "Requests/s": number(stage.requests_per_second),
        "Output tokens/s": number(stage.output_tokens_per_second),
        "Goodput/s": number(stage.goodput_per_second),
        "Cost per million output tokens": number(stage.cost.per_million_output_tokens if stage.cost else None),
    }


def _target(result: Result, target: TargetResult) -> Iterator[str]:
    setup = target.setup
    yield f"## {_text(target.name)}"
    about = [setup.model, " ".join(filter(None, [setup.server, setup.server_version])), setup.image, setup.gpu_product]
    yield _text(", ".join(filter(None, [*about, "a simulation that describes no GPU" * setup.simulated])))
    if target.capacity:
        yield f"**Capacity:** {_text(target.capacity.message)}"
    yield _table([_stage_cells(stage, gated_outcome(result, target, stage)) for stage in target.stages])
    yield _table(
        [
            {
                "Stage": stage.name,
                "Class": view.part or "",
                "Objective": objective_name(view.goal),
                "Outcome": view.text,
            }
            for stage in target.stages
            if not target.capacity or stage.name == target.capacity.stage
            for view in objective_views(stage)
        ]
    )
    remarks = [target.error.message] if target.error else []
    remarks += explain(target)
    remarks += [problem.message for problem in target.problems]
    for stage in target.stages:
        remarks += [f"{stage.name}: {problem.message}" for problem in stage.problems]
        remarks += [f"{stage.name}: {describe_failure(error)}" for error in stage.errors]
    yield _list(remarks + target_remarks(target))


def _comparison(comparison: Comparison) -> Iterator[str]:
    yield "## Recommendation"
    yield _text(comparison.recommendation)
    unranked = [f"{each.name} has no rank: {each.unranked}" for each in comparison.ranking if each.unranked]
    yield _list([*unranked, *comparison.notes, *comparison.differences])


def _regression(regression: Regression) -> Iterator[str]:
    yield "## Against the baseline"
    yield _text(regression.summary)
    order = ["Regressed", "Improved", "Unchanged"]
    findings = sorted(regression.findings, key=lambda finding: order.index(finding.outcome))
    yield _table(
        [
            {"Target": each.target, "Stage": each.stage, "Figure": label(each.figure)}
            | finding_cells(each)
            | {"Outcome": describe_outcome(each)}
            for each in findings[:MAX_FINDINGS]
        ]
    )
    if len(findings) > MAX_FINDINGS:
        yield f"result.json has {len(findings) - MAX_FINDINGS} more."


def render_markdown(result: Result) -> str:
    verdict = result.verdict
    blocks = [
        f"# {_text(result.name)}: {verdict.phase} ({_text(verdict.reason)})",
        _list(verdict.reasons + verdict.notes),
    ]
    blocks += _comparison(result.comparison) if result.comparison else []
    blocks += _regression(result.regression) if result.regression else []
    blocks += [block for target in result.targets for block in _target(result, target)]
    return "\n\n".join(filter(None, blocks)) + "\n"
