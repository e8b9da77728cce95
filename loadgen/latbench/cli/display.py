"""Shows results in a terminal, or as plain lines when the output is piped."""

from collections.abc import Iterator
from textwrap import wrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from latbench.latency import LATENCIES, LatencyMetric
from latbench.regression.formatting import describe_baseline
from latbench.report import ranking
from latbench.report.conditions import conditions
from latbench.report.remarks import (
    P95_SPELLED_OUT,
    Remark,
    comparison_remarks,
    remark_lines,
    spelled_out,
    target_remarks,
)
from latbench.report.tables import FINDINGS_IN_SIGHT, finding_texts, ordered_findings
from latbench.report.tuning import TuningView, tuning_views
from latbench.result.base import clip
from latbench.result.cost import Comparison
from latbench.result.formatting import (
    counted,
    gated_outcome,
    listed_stages,
    number,
    objective_views,
    percentiles,
    work_rates,
)
from latbench.result.regression import Regression
from latbench.result.run import Result, TargetResult, Verdict
from latbench.result.stage import Figures
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.workload import POOLING_APIS
from latbench.verdict.budget import describe_spend
from latbench.verdict.diagnosis import explain
from latbench.verdict.rules import deciding_stages

_COLOURS = {
    # Verdicts
    "Passed": "green",
    "Failed": "red",
    "Error": "red",
    "Cancelled": "yellow",
    # Outcomes of stages
    "passed": "green",
    "failed": "red",
    "regressed": "red",
    "invalid": "yellow",
    "inconclusive": "yellow",
    "not compared": "yellow",
    "not judged": "dim",
    # Findings of `latbench doctor`
    "ok": "green",
    "warn": "yellow",
    "fail": "red",
    "unknown": "dim",
}

Row = dict[str, Text]
"""A table's cells by their heading."""


def new_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def aligned_columns(rows: list[list[str]]) -> list[str]:
    """Lines of plain text, in which each column is as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _print_wrapped(console: Console, text: str, prefix: Text | str = "") -> None:
    """A terminal gets the text wrapped beside the prefix. A pipe gets one line, for grep."""
    lines = [text]
    if console.is_terminal:
        width = max(console.width - len(prefix), 20)
        lines = wrap(text, width, break_long_words=False, break_on_hyphens=False)
    line_break = "\n" + " " * len(prefix)
    console.print(Text.assemble(prefix, line_break.join(lines)), soft_wrap=True)


def _print_indented(console: Console, lines: list[str]) -> None:
    for line in lines:
        _print_wrapped(console, line, prefix="  ")


def _shown_metrics(target: TargetResult) -> list[LatencyMetric]:
    """The headline metrics, those of sessions, and any that usually repeats another but differs from it here."""
    shown = []
    for metric in LATENCIES.values():
        differs = any(stage.latency(metric.key) and not stage.is_repeat(metric.key) for stage in target.stages)
        is_wanted = metric.is_headline or ((metric.repeats or metric.is_per_session) and differs)
        is_measurable = target.setup.stream is not False or not metric.needs_stream
        if is_wanted and is_measurable:
            shown.append(metric)
    return shown


def _latency_heading(metric: LatencyMetric) -> str:
    return f"{metric.label} ms\np50/95/99"


def _figure_cells(name: str, figures: Figures, metrics: list[LatencyMetric], style: str = "") -> Row:
    cells = {"stage": name, "succeeded\nof sent": f"{figures.requests.succeeded:,}/{figures.requests.sent:,}"}
    for metric in metrics:
        cells[_latency_heading(metric)] = percentiles(figures.latency(metric.key)) or "-"
    return {heading: Text(cell, style) for heading, cell in cells.items()}


def _rows(result: Result, target: TargetResult, metrics: list[LatencyMetric]) -> Iterator[Row]:
    """A row for each stage, followed by rows for its classes and turns."""
    for stage in listed_stages(target):
        outcome = gated_outcome(result, target, stage)
        rates = work_rates(stage, target.setup.api in POOLING_APIS)
        yield _figure_cells(stage.name, stage, metrics) | {
            "requests\nper s": Text(number(stage.requests_per_second) or "-"),
            **{unit.lower().replace(" ", "\n"): Text(rate or "-") for unit, rate in rates.items()},
            "outcome": Text(outcome, _COLOURS[outcome]),
        }
        for part in stage.parts:
            yield _figure_cells(f"  {part.name}", part, metrics, "dim")


def _table(rows: list[Row], headings: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("stage", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(row.get(heading) for heading in ("stage", *headings)))
    return table


def _tables(console: Console, rows: list[Row], latency_headings: list[str]) -> list[Table]:
    """One table if it fits the terminal. Otherwise the latencies move to further tables, so that no number is cut."""

    def fits(headings: list[str]) -> bool:
        unbounded = console.options.update_width(10_000)
        return console.measure(_table(rows, headings), options=unbounded).maximum <= console.width

    _, *headings = rows[0]
    if fits(headings):
        return [_table(rows, headings)]
    groups = [[heading for heading in headings if heading not in latency_headings], []]
    for heading in latency_headings:
        if groups[-1] and not fits([*groups[-1], heading]):
            groups.append([])
        groups[-1].append(heading)
    return [_table(rows, group) for group in groups]


def _title(target: TargetResult) -> Text:
    setup = target.setup
    facts = [f"model {setup.model}" if setup.model else None, None if setup.simulated else setup.server]
    about = ", ".join(filter(None, [*facts, setup.gpu_product]))
    if setup.simulated:
        about += " (SIMULATED)"
    return Text.assemble((target.name, "bold"), "  ", about)


def _objectives_not_missed(target: TargetResult) -> Iterator[str]:
    """The missed ones are among the verdict's reasons."""
    for stage in deciding_stages(target):
        for view in objective_views(stage):
            if view.state != "missed" and view.value:
                yield f'{stage.name}: the objective "{view.name} within {view.objective.max_ms:g} ms" was {view.text}'


def _role_queues(target: TargetResult) -> Iterator[str]:
    """With split serving, what each role's queue was. Of a search, only the stage at its capacity."""
    for stage in [target.capacity_stage] if target.capacity_stage else target.stages:
        for role in (stage.server and stage.server.roles) or []:
            facts = [] if role.queue_ms is None else [f"{number(role.queue_ms)} ms a request"]
            if role.waiting:
                facts.append(f"{number(role.waiting.mean)} waiting on average, {role.waiting.max:.0f} at most")
            if facts:
                yield f"{stage.name}: {role.role.lower()} queue: {'; '.join(facts)}"


def _is_worth_printing(target: TargetResult, remark: Remark) -> bool:
    if remark.in_verdict:
        return False
    if remark.stage and remark.stage.valid and target.capacity_stage:
        # A search's other probes are meant to fail or to be brief, so their problems are expected.
        return remark.stage is target.capacity_stage
    return True


def _show_target(console: Console, result: Result, target: TargetResult, defined: set[LatencyMetric]) -> None:
    """`defined` holds the metrics that earlier tables have spelled out. This table's are added to it."""
    if target.steady_stages:
        metrics = _shown_metrics(target)
        console.print(_title(target))
        for table in _tables(console, list(_rows(result, target, metrics)), list(map(_latency_heading, metrics))):
            console.print(table)
            console.print()
        if undefined := [metric.key for metric in metrics if metric not in defined]:
            _print_indented(console, [spelled_out(undefined), P95_SPELLED_OUT])
            console.print()
            defined.update(metrics)
    remarks = [remark for remark in target_remarks(target) if _is_worth_printing(target, remark)]
    log = target.error.log if target.error else None
    lines = [
        *_objectives_not_missed(target),
        *_role_queues(target),
        *explain(target),
        *remark_lines(target, remarks),
        *(log or []),
    ]
    _print_indented(console, lines)
    if lines:
        console.print()


def _show_tuning(console: Console, tuned: TuningView) -> None:
    console.print(Text.assemble((tuned.target.name, "bold"), "  tuning"))
    _print_indented(console, [clip(line) for line in tuned.lines()])
    for place, text in tuned.settings_to_paste().items():
        console.print(f"\n# {place}:\n{text}", soft_wrap=True)
    console.print()


def show_paragraph(text: str) -> None:
    _print_wrapped(new_console(), text)


def _show_rows(console: Console, rows: list[dict[str, str]]) -> None:
    """A table of text, whose cells wrap where the terminal is narrow."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for heading in rows[0]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(row.get(heading, "")) for heading in rows[0]))
    console.print(table)
    console.print()


def show_comparison(spec: BenchmarkSpec, comparison: Comparison) -> None:
    console = new_console()
    if comparison.ranking:
        _show_rows(console, ranking.text_rows(spec, comparison))
    _print_wrapped(console, comparison.recommendation)
    lines = [*ranking.explanations(comparison), ranking.cheapest_at_other_loads(comparison)]
    _print_indented(console, [*filter(None, lines), *comparison_remarks(comparison)])


def _show_regression(console: Console, regression: Regression, verdict: Verdict) -> None:
    """Every figure that changed, and the largest changes within the noise."""
    findings = ordered_findings(regression)
    shown = findings[: max(FINDINGS_IN_SIGHT, sum(finding.outcome != "Unchanged" for finding in findings))]
    if baseline := describe_baseline(regression):
        _print_wrapped(console, baseline)
    if shown:
        _show_rows(console, list(map(finding_texts, shown)))
    if rest := len(findings) - len(shown):
        console.print(f"Within noise, and moved less: {counted(rest, 'more figure')}.")
    if verdict.passed and regression.summary not in verdict.notes:
        _print_wrapped(console, regression.summary)


def show_result(result: Result) -> None:
    console = new_console()
    defined: set[LatencyMetric] = set()
    tunings = tuning_views(result)
    for target in result.targets:
        _show_target(console, result, target, defined)
        if target.name in tunings:
            _show_tuning(console, tunings[target.name])
    if result.comparison:
        spec = BenchmarkSpec.model_validate(result.spec)
        for heading, text in conditions(spec, result.targets, result.comparison).items():
            _print_wrapped(console, text, prefix=f"{heading}: ")
        console.print()
        show_comparison(spec, result.comparison)
    if result.regression:
        _show_regression(console, result.regression, result.verdict)
    if result.spend:
        _print_wrapped(console, describe_spend(result.spend, result.currency))
    show_verdict(result.verdict)


def show_verdict(verdict: Verdict) -> None:
    console = new_console()
    console.print(Text.assemble((verdict.phase, f"bold {_COLOURS[verdict.phase]}"), f" ({verdict.reason})"))
    _print_indented(console, verdict.reasons + verdict.notes)


def show_finding(topic: str, state: str, found: str, fix: str) -> None:
    """Prints one check of `latbench doctor`."""
    console = new_console()
    _print_wrapped(console, clip(found), prefix=Text.assemble((f"{state:8}", _COLOURS[state]), f"{topic:13}"))
    if fix:
        _print_wrapped(console, clip(fix), prefix=f"{'fix: ':>21}")
