"""Progress and results in a terminal."""

from collections.abc import Iterator
from time import monotonic

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from latbench.assignment import Progress
from latbench.regression.wording import number
from latbench.result.run import Result, TargetResult
from latbench.result.stage import Figures, Latency, StageResult

_PLAIN_EVERY_S = 10
_COLOURS = {"Passed": "green", "Failed": "red", "Error": "red", "Cancelled": "yellow"}
_STEPS = {"WarmingUp": "warming up"}


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


class Ticker:
    """One line that keeps changing on a terminal; otherwise a line now and then."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._last: tuple[object, float] = None, 0

    def __enter__(self) -> "Ticker":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def show(self, target: str, progress: Progress) -> None:
        place = f"{target}/{progress.stage}" if progress.stage else target
        line = f"{place}: {_STEPS.get(progress.step, progress.step.lower())}"
        self.tell(
            line,
            f"{progress.percent:3d}% " * bool(progress.stages)
            + line
            + f", {progress.sent:,} sent, {progress.failed:,} failed, {progress.in_flight:,} in flight"
            * bool(progress.sent),
        )

    def tell(self, state: str, line: str) -> None:
        if self._console.is_terminal:
            self._live.update(Text(line), refresh=True)
        elif state != self._last[0] or monotonic() > self._last[1] + _PLAIN_EVERY_S:
            self._last = state, monotonic()
            self.say(line)


def _percentiles(latency: Latency | None) -> str:
    return "/".join(map(number, (latency.p50, latency.p95, latency.p99))) if latency else "-"


def _outcome(stage: StageResult) -> Text:
    if not stage.valid:
        return Text("invalid", "yellow")
    return Text("pass", "green") if stage.passed else Text("fail", "red" if stage.judged else "dim")


def _cells(name: str, figures: Figures, metrics: list[str]) -> list[str]:
    requests = f"{figures.requests.succeeded:,}/{figures.requests.planned:,}"
    return [name, requests, *(_percentiles(getattr(figures, f"{metric}_ms")) for metric in metrics)]


def _table(target: TargetResult) -> Table:
    thinks = any(one.ttfo_ms and one.ttft_ms and one.ttfo_ms.p50 > 1.05 * one.ttft_ms.p50 for one in target.stages)
    streamed = target.setup.stream is not False
    metrics = [*["ttft"] * streamed, *["ttfo"] * thinks, *["tpot"] * streamed, "e2e"]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("stage", overflow="fold")
    for heading in ("ok", *(f"{metric.upper()} ms\np50/95/99" for metric in metrics), "req/s", "tok/s", ""):
        table.add_column(heading, justify="right", overflow="fold")
    for stage in target.stages:
        rates = (
            "-" if rate is None else number(rate)
            for rate in (stage.requests_per_second, stage.output_tokens_per_second)
        )
        table.add_row(*_cells(stage.name, stage, metrics), *rates, _outcome(stage))
        for part in (*(stage.classes or []), *(stage.turns or [])):
            table.add_row(*_cells(f"  {part.name}", part, metrics), style="dim")
    return table


def _remarks(target: TargetResult) -> Iterator[str]:
    """What the verdict's own reasons leave unsaid."""
    if target.capacity:
        yield target.capacity.message
    yield from (problem.message for problem in target.problems if problem.effect != "Failed")
    yield from target.error.log or [] if target.error else []
    for stage in target.stages:
        if target.capacity and target.capacity.stage not in (None, stage.name) and stage.valid:
            continue  # A search's other probes are meant to fail, or to be brief.
        if stage.planned_cache_hit_rate:
            observed = stage.cache_hit_rate or (stage.server and stage.server.prefix_cache_hit_rate)
            seen = "unknown" if observed is None else f"{observed:.0%}"
            yield f"{stage.name}: prefix-cache hits planned {stage.planned_cache_hit_rate:.0%}, observed {seen}"
        yield from (f"{stage.name}: {error.count} x {error.kind}: {error.example[:200]}" for error in stage.errors[:3])
        for problem in stage.problems:
            if problem.effect in ("Note", "NotComparable") or target.capacity or not stage.judged:
                yield f"{stage.name}: {problem.message}"


def show_result(result: Result) -> None:
    console, verdict = _console(), result.verdict
    for target in result.targets:
        setup = target.setup
        about = [setup.model, "SIMULATED" if setup.simulated else setup.server, setup.gpu_product]
        if target.stages:
            console.print(Text.assemble((target.name, "bold"), "  ", ", ".join(filter(None, about))))
            console.print(_table(target))
        for remark in _remarks(target):
            console.print(f"  {remark}", soft_wrap=True)
        if target.stages:
            console.print()
    if result.comparison:
        console.print(result.comparison.recommendation, soft_wrap=True)
    console.print(Text.assemble((verdict.phase, f"bold {_COLOURS[verdict.phase]}"), f" ({verdict.reason})"))
    for line in (*verdict.reasons, *verdict.notes):
        console.print(f"  {line}", soft_wrap=True)
