"""Shows a run's progress: changing lines on a terminal, or lines now and then when the output is piped."""

from time import monotonic

from rich.live import Live
from rich.text import Text

from latbench.cli.display import new_console
from latbench.driver import Progress, Step
from latbench.result.formatting import describe_live, time_left

_PIPED_PROGRESS_INTERVAL_S = 10


class ProgressLine:
    def __init__(self, text: str, state: str | None = None) -> None:
        """`state` is the text without its counters. A change of state is always shown at once."""
        self.text = text
        self.state = state or text


class ProgressDisplay:
    """Updates a line in place on a terminal. To a pipe, it prints the line at intervals."""

    def __init__(self) -> None:
        self._console = new_console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._printed_state: str | None = None
        self._printed_at_s = 0.0

    def __enter__(self) -> "ProgressDisplay":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def print(self, text: str) -> None:
        """Prints a line that stays."""
        self._console.print(text, soft_wrap=True)

    def update(self, line: ProgressLine) -> None:
        if self._console.is_terminal:
            self._live.update(Text(line.text), refresh=True)
        elif line.state != self._printed_state or monotonic() > self._printed_at_s + _PIPED_PROGRESS_INTERVAL_S:
            self._printed_state = line.state
            self._printed_at_s = monotonic()
            self.print(line.text)


def describe_progress(target: str, progress: Progress) -> ProgressLine:
    place = f"{target}/{progress.stage}" if progress.stage else target
    step = "warming up" if progress.step == Step.WARMING_UP else progress.step.lower()
    text = state = f"{place}: {step}, attempt {progress.attempt}" if progress.attempt else f"{place}: {step}"
    if progress.stages:
        text = f"{progress.percent:3d}% {text}"
    if progress.sent:
        text += f", {progress.sent:,} sent, {progress.failed:,} failed, {progress.in_flight:,} in flight"
    if progress.capacity_estimate:
        text += f"; capacity about {progress.capacity_estimate:g}/s so far"
    if progress.seconds_left is not None:
        text += f"; about {time_left(progress.seconds_left)}"
    if progress.live:
        text += f"\n  {describe_live(progress.live)}"
    return ProgressLine(text, state)
