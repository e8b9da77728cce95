"""A summary for a pull request or a CI job's page."""

import re
from collections.abc import Iterable, Iterator
from html import escape

from latbench.export.words import describe_objective, objective_name
from latbench.regression.wording import amount, label, number, unit
from latbench.result.regression import Regression
from latbench.result.run import Result, TargetResult
from latbench.result.stage import StageResult

MOST_FINDINGS = 100
# Markup, and what would become a link or an emoji.
_ACTIVE = re.compile(r"[\\`*_\[\]|~#$]|:(?=\S)|(?<=www)\.|^[-+=](?!\d)|(?<=\d)[.)](?= |$)", re.IGNORECASE)


def _text(text: str) -> str:
    escaped = escape(_ACTIVE.sub(r"\\\g<0>", text.strip()), quote=False)
    # Forges find mentions after rendering, so only a word joiner stops one.
    return re.sub(r"[@#]", r"\g<0>&NoBreak;", escaped)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [" | ".join(map(_text, row)) for row in zip(*columns, strict=True)]
    return (
        "\n".join(f"| {line} |" for line in [lines[0], " | ".join(["---"] * len(columns)), *lines[1:]]) if lines else ""
    )


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _stage_cells(stage: StageResult) -> dict[str, str]:
    outcome = (
        "invalid" if not stage.valid else "not judged" if not stage.judged else "passed" if stage.passed else "failed"
    )
    latencies = {
        f"{name} p50 / p95 / p99 ms": " / ".join(map(number, (ms.p50, ms.p95, ms.p99))) if ms else ""
        for name, ms in (("TTFT", stage.ttft_ms), ("TPOT", stage.tpot_ms), ("E2E", stage.e2e_ms))
    }
    return {
        "Stage": stage.name,
        "Outcome": outcome,
        "Succeeded": f"{stage.requests.succeeded:,} of {stage.requests.planned:,}",
        **latencies,
        "Requests/s": number(stage.requests_per_second),
        "Output tokens/s": number(stage.output_tokens_per_second),
        "Goodput/s": number(stage.goodput_per_second),
        "Cost per million output tokens": number(stage.cost.per_million_output_tokens if stage.cost else None),
    }


def _target(target: TargetResult) -> Iterator[str]:
    setup = target.setup
    yield f"## {_text(target.name)}"
    about = [setup.model, " ".join(filter(None, [setup.server, setup.server_version])), setup.image, setup.gpu_product]
    yield _text(", ".join(filter(None, [*about, "a simulation that describes no GPU" * setup.simulated])))
    if target.capacity:
        yield f"**Capacity:** {_text(target.capacity.message)}"
    if rows := [_stage_cells(stage) for stage in target.stages]:
        yield _table(list(rows[0]), [list(row.values()) for row in rows])
    yield _table(
        ["Stage", "Class", "Objective", "Outcome"],
        [
            [stage.name, "" if part is stage else part.name, objective_name(goal), describe_objective(goal)]
            for stage in target.stages
            if not target.capacity or stage.name == target.capacity.stage
            for part in (stage, *(stage.classes or []))
            for goal in part.objectives
        ],
    )
    remarks = [target.error.message] if target.error else []
    remarks += [problem.message for problem in target.problems]
    for stage in target.stages:
        remarks += [f"{stage.name}: {problem.message}" for problem in stage.problems]
        remarks += [f"{stage.name}: {error.count} {error.kind}, such as: {error.example}" for error in stage.errors]
    yield _list(remarks)


def _regression(regression: Regression) -> Iterator[str]:
    yield "## Against the baseline"
    yield _text(regression.summary)
    order = ["Regressed", "Improved", "Unchanged"]
    findings = sorted(regression.findings, key=lambda finding: order.index(finding.outcome))
    yield _table(
        ["Target", "Stage", "Figure", "Baseline", "This run", "Change", "Unchanged within", "Outcome"],
        [
            [
                each.target,
                each.stage,
                label(each.figure),
                amount(each.figure, each.baseline) + unit(each.figure),
                "failed requests" if each.value is None else amount(each.figure, each.value) + unit(each.figure),
                "" if each.change is None else f"{each.change:+.1%}",
                f"{amount(each.figure, each.low)} to {amount(each.figure, each.high)}",
                each.outcome,
            ]
            for each in findings[:MOST_FINDINGS]
        ],
    )
    if len(findings) > MOST_FINDINGS:
        yield f"result.json has {len(findings) - MOST_FINDINGS} more."


def render_markdown(result: Result) -> str:
    verdict = result.verdict
    blocks = [
        f"# {_text(result.name)}: {verdict.phase} ({_text(verdict.reason)})",
        _list(verdict.reasons + verdict.notes),
    ]
    blocks += _regression(result.regression) if result.regression else []
    blocks += [block for target in result.targets for block in _target(target)]
    return "\n\n".join(filter(None, blocks)) + "\n"
