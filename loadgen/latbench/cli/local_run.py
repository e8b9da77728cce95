"""The driver of a local run: it is the coordinator's site, and keeps the output folder up to date."""

import signal
from collections.abc import Callable
from pathlib import Path

from latbench.analysis import Course
from latbench.assignment import Assignment, Measurements, Progress, Site, Surroundings
from latbench.cli.display import Ticker, show_result
from latbench.conclusion import conclude
from latbench.errors import BadInput
from latbench.export.formats import FORMATS
from latbench.export.records import append_records
from latbench.local import assign
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec

Engine = Callable[[Assignment, Site, Callable[[Course], None] | None], TargetResult]


class LocalRun:
    def __init__(self, name: str, spec: BenchmarkSpec, folder: Path, output: Path, keep_records: bool) -> None:
        if spec.baseline:
            raise BadInput(
                "baseline names an object in a cluster; remove it, and use `latbench compare` on the results"
            )
        self._name, self._spec, self._output = name, spec, output
        self._assignments = [assign(spec, target, folder) for target in spec.targets]
        self._records = output / "records.csv" if keep_records else None
        self._targets: dict[str, TargetResult] = {}
        self._cancelled = False
        self._ticker = Ticker()
        try:
            output.mkdir(parents=True, exist_ok=True)
            (probe := output / ".partial").touch()
            probe.unlink()
        except OSError as error:
            raise BadInput(f"--output: cannot write to {output}: {error.strerror}") from None

    def measure(self, engine: Engine) -> Result:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._cancel)
        if self._records:
            self._records.write_text("")
        with self._ticker:
            for assignment in self._assignments:
                if not self._cancelled:
                    self._current = assignment.target_spec
                    engine(assignment, self, self._keep_records if self._records else None)
        result = self._write(self._cancelled, "json", "html")
        show_result(result)
        self._ticker.say(f"Wrote result.json and report.html to {self._output}")
        return result

    def observe(self) -> Surroundings:
        return Surroundings(urls=[self._current.url or ""], cancel=self._cancelled)

    def show(self, progress: Progress) -> None:
        self._ticker.show(self._current.name, progress)

    def save(self, measurements: Measurements) -> None:
        target = measurements.target
        if target.name not in self._targets:
            for problem in target.problems:
                self._ticker.say(f"{target.name}: {problem.message}")
        self._targets[target.name] = target
        if target.stages and not measurements.finished:
            # If this process is killed, the file holds the finished stages, and says that the run did not end.
            self._write(True, "json")

    def _cancel(self, number: int, _frame: object) -> None:
        self._cancelled = True
        signal.signal(number, signal.SIG_DFL)

    def _keep_records(self, course: Course) -> None:
        if self._records:
            append_records(self._records, self._current.name, course)

    def _write(self, cancelled: bool, *formats: str) -> Result:
        result = conclude(self._name, self._spec, list(self._targets.values()), cancelled)
        for form in (FORMATS[name] for name in formats if name in FORMATS):
            (partial := self._output / ".partial").write_text(form.render(result), encoding="utf-8")
            partial.replace(self._output / form.file_name)
        return result
