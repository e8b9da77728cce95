"""Progress and results in a terminal."""

from collections.abc import Iterator
from textwrap import wrap
from time import monotonic

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from latbench.driver import Progress
from latbench.regression.formatting import describe_regressed_figures
from latbench.result.base import clip
from latbench.result.formatting import (
    INCONCLUSIVE,
    describe_failure,
    describe_unmeasured,
    gated_outcome,
    number,
    objective_views,
    percentiles,
)
from latbench.result.run import Result, TargetResult, Verdict
from latbench.result.stage import Figures
from latbench.spec.objective import METRICS
from latbench.verdict.diagnosis import explain
from latbench.verdict.remarks import target_remarks

_PLAIN_EVERY_S = 10
_COLOURS = {"Passed": "green", "Failed": "red", "Error": "red", "Cancelled": "yellow"}
_COLOURS |= {"ok": "green", "warn": "yellow", "fail": "red", "unknown": "dim"}
_COLOURS |= {"passed": "green", "failed": "red", "not judged": "dim", "invalid": "yellow"}
_COLOURS |= {"inconclusive": "yellow", "regressed": "red", "not compared": "yellow"}
_LATENCY = " ms\np50/95/99"
_STEPS = {"WarmingUp": "warming up"}


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


class ProgressDisplay:
    """Lines that keep changing on a terminal; otherwise they are printed now and then."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._last: tuple[object, float] = None, 0

    def __enter__(self) -> "ProgressDisplay":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def tell(self, state: str, lines: str) -> None:
        """Piped, the lines are printed at once only if the state has changed."""
        if self._console.is_terminal:
            self._live.update(Text(lines), refresh=True)
        elif state != self._last[0] or monotonic() > self._last[1] + _PLAIN_EVERY_S:
            self._last = state, monotonic()
            self.say(lines)


def progress_words(target: str, progress: Progress) -> tuple[str, str]:
    """As for Ticker.tell."""
    place = f"{target}/{progress.stage}" if progress.stage else target
    state = f"{place}: {_STEPS.get(progress.step, progress.step.lower())}"
    counts = f", {progress.sent:,} sent, {progress.failed:,} failed, {progress.in_flight:,} in flight"
    return state, f"{progress.percent:3d}% " * bool(progress.stages) + state + counts * bool(progress.sent)


def _hang(console: Console, lead: Text | str, words: str) -> None:
    """A terminal gets the words wrapped beside the lead. A pipe gets one line, for grep."""
    lead = Text(lead) if isinstance(lead, str) else lead
    room = max(console.width - len(lead), 20)
    lines = wrap(words, room, break_long_words=False, break_on_hyphens=False) if console.is_terminal else [words]
    console.print(lead + ("\n" + " " * len(lead)).join(lines), soft_wrap=True)


def _rows(result: Result, target: TargetResult) -> Iterator[dict[str, Text]]:
    """By heading, the cells of each stage, and of its classes and turns."""
    thinks = any(one.ttfo_ms and one.ttft_ms and one.ttfo_ms.p50 > 1.05 * one.ttft_ms.p50 for one in target.stages)
    streamed = target.setup.stream is not False
    shown = {"ttft": streamed, "ttfo": thinks, "tpot": streamed, "e2e": True}
    metrics = [metric for metric in METRICS if shown.get(metric)]

    def cells(name: str, figures: Figures, style: str = "") -> dict[str, Text]:
        row = {"stage": name, "ok": f"{figures.requests.succeeded:,}/{figures.requests.sent:,}"}
        row |= {f"{metric.upper()}{_LATENCY}": percentiles(figures.latency(metric)) or "-" for metric in metrics}
        return {heading: Text(cell, style) for heading, cell in row.items()}

    for stage in target.stages:
        rates = {"req/s": stage.requests_per_second, "tok/s": stage.output_tokens_per_second}
        totals = {heading: Text(number(rate) or "-") for heading, rate in rates.items()}
        word = gated_outcome(result, target, stage)
        yield cells(stage.name, stage) | totals | {"": Text(word, _COLOURS[word])}
        for part in stage.parts:
            yield cells(f"  {part.name}", part, "dim")


def _table(rows: list[dict[str, Text]], headings: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("stage", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(row.get(heading) for heading in ("stage", *headings)))
    return table


def _tables(console: Console, rows: list[dict[str, Text]]) -> Iterator[Table]:
    """One table if it fits. Otherwise the latencies go below, in as many as it takes: a number is never cut."""

    def fits(headings: list[str]) -> bool:
        unbounded = console.options.update_width(10_000)
        return console.measure(_table(rows, headings), options=unbounded).maximum <= console.width

    headings = list(rows[0])[1:]
    groups = [headings]
    if not fits(headings):
        groups = [[heading for heading in headings if _LATENCY not in heading], []]
        for heading in (heading for heading in headings if _LATENCY in heading):
            if groups[-1] and not fits([*groups[-1], heading]):
                groups.append([])
            groups[-1].append(heading)
    return (_table(rows, group) for group in groups)


def _objectives(target: TargetResult) -> Iterator[str]:
    """Those that were not missed, as the verdict's reasons have the rest."""
    for stage in filter(None, [target.capacity_stage]) if target.capacity else target.stages:
        for view in objective_views(stage) if stage.judged and stage.valid else []:
            if view.state != "missed" and view.value:
                yield f"{stage.name}: {view.name} within {view.goal.max_ms:g} ms {view.text}"


def _remarks(target: TargetResult) -> Iterator[str]:
    """What the verdict's own reasons leave unsaid."""
    if target.capacity:
        yield target.capacity.message
    yield from _objectives(target)
    yield from explain(target)
    yield from (problem.message for problem in target.problems if problem.effect != "Failed")
    yield from target.error.log or [] if target.error else []
    for stage in target.stages:
        if target.capacity and target.capacity.stage not in (None, stage.name) and stage.valid:
            continue  # A search's other probes are meant to fail, or to be brief.
        if unmeasured := describe_unmeasured(stage.requests):
            yield f"{stage.name}: of {stage.requests.planned:,} planned requests, {unmeasured}"
        if stage.planned_cache_hit_rate:
            observed = stage.observed_cache_hit_rate
            seen = "unknown" if observed is None else f"{observed:.0%}"
            yield f"{stage.name}: prefix-cache hits planned {stage.planned_cache_hit_rate:.0%}, observed {seen}"
        yield from (f"{stage.name}: {describe_failure(error, 200)}" for error in stage.errors[:3])
        for problem in stage.problems:
            in_verdict = problem.kind == INCONCLUSIVE or problem.effect in ("Invalid", "Failed")
            if not in_verdict or target.capacity or not stage.judged:
                yield f"{stage.name}: {problem.message}"
    yield from target_remarks(target)


def show_result(result: Result) -> None:
    console = _console()
    for target in result.targets:
        setup = target.setup
        about = [setup.model and f"model {setup.model}", None if setup.simulated else setup.server, setup.gpu_product]
        if target.stages:
            console.print(
                Text.assemble(
                    (target.name, "bold"), "  ", ", ".join(filter(None, about)), " (SIMULATED)" * setup.simulated
                )
            )
            for index, table in enumerate(_tables(console, list(_rows(result, target)))):
                console.line(bool(index))
                console.print(table)
        for remark in _remarks(target):
            _hang(console, "  ", remark)
        if target.stages:
            console.print()
    if comparison := result.comparison:
        _hang(console, "", comparison.recommendation)
        unranked = [f"{each.name} has no rank: {each.unranked}" for each in comparison.ranking if each.unranked]
        someone_ranked = len(unranked) < len(comparison.ranking)
        for line in (*(unranked if someone_ranked else []), *comparison.notes, *comparison.differences):
            _hang(console, "  ", line)
    if regression := result.regression:
        if figures := describe_regressed_figures(regression):
            console.print("Regressed figures")
        for line in figures:
            _hang(console, "  ", line)
        if result.verdict.passed and regression.summary not in result.verdict.notes:
            _hang(console, "", regression.summary)
    show_verdict(result.verdict)


def show_verdict(verdict: Verdict) -> None:
    console = _console()
    console.print(Text.assemble((verdict.phase, f"bold {_COLOURS[verdict.phase]}"), f" ({verdict.reason})"))
    for line in (*verdict.reasons, *verdict.notes):
        _hang(console, "  ", line)


def show_finding(topic: str, state: str, found: str, fix: str) -> None:
    console = _console()
    _hang(console, Text.assemble((f"{state:8}", _COLOURS[state]), f"{topic:13}"), clip(found))
    if fix:
        _hang(console, f"{'fix: ':>21}", clip(fix))
