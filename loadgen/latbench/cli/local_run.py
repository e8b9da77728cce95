"""The driver of a local run: it is the coordinator's site, and keeps the output folder up to date."""

import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from latbench.analysis.course import Course
from latbench.archive import UploadFailed, run_folder, upload
from latbench.assignment import Assignment, Measurements, Progress, Site, Surroundings
from latbench.cli.display import Ticker, progress_words, show_result
from latbench.cli.output import prepare_folder, write_files
from latbench.errors import BadInput
from latbench.export.records import append_records
from latbench.judging.conclusion import conclude
from latbench.local import assign
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec

Engine = Callable[[Assignment, Site, Callable[[Course], None] | None], TargetResult]
_PAUSE_PER_WRITE = 10


class LocalRun:
    def __init__(self, name: str, spec: BenchmarkSpec, folder: Path, output: Path, keep_records: bool) -> None:
        if spec.baseline:
            raise BadInput(
                "baseline names an object in a cluster; remove it, and use `latbench compare` on the results"
            )
        if (archive := spec.archive) and (archive.persistent_volume_claim or archive.secret_ref):
            raise BadInput("archive names an object in a cluster; here, use a url, with credentials in the environment")
        keep_records |= bool(archive and archive.records)
        self._name, self._spec, self._output = name, spec, output
        self._assignments = [assign(spec, target, folder) for target in spec.targets]
        self._records = output / "records.csv" if keep_records else None
        self._targets: dict[str, TargetResult] = {}
        self._cancelled = self._unwritten = False
        self._write_at_s = 0.0
        self._ticker = Ticker()
        prepare_folder(output)

    def measure(self, engine: Engine) -> Result:
        started_at = datetime.now(UTC)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._cancel)
        if self._records:
            self._records.write_text("")
        with self._ticker:
            for assignment in self._assignments:
                if not self._cancelled:
                    self._current = assignment.target_spec
                    engine(assignment, self, self._keep_records if self._records else None)
        result = self._conclude(self._cancelled)
        files = write_files(result, self._output, "json", "html")
        show_result(result)
        self._ticker.say(f"Wrote result.json and report.html to {self._output}")
        if archive := self._spec.archive:
            folder = run_folder(str(archive.url), self._name, started_at, secrets.token_hex(4))
            self._archive([*files, *([self._records] if self._records and archive.records else [])], folder)
        return result

    def _archive(self, files: list[Path], folder: str) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            upload(files, folder)
        except UploadFailed as error:
            self._ticker.say(f"Archive: failed, and the result is still in {self._output}: {error}")
        else:
            self._ticker.say(f"Archive: written to {folder}")

    def observe(self) -> Surroundings:
        return Surroundings(urls=[self._current.url or ""], cancel=self._cancelled)

    def show(self, progress: Progress) -> None:
        self._ticker.tell(*progress_words(self._current.name, progress))
        with suppress(BadInput):  # The next save or the end reports a full disk.
            self._write_so_far()

    def save(self, measurements: Measurements) -> None:
        target = measurements.target
        if target.name not in self._targets:
            for problem in target.problems:
                self._ticker.say(f"{target.name}: {problem.message}")
        self._targets[target.name] = target
        self._unwritten |= bool(target.stages) and not measurements.finished
        self._write_so_far()

    def _write_so_far(self) -> None:
        """If this process is killed, the file holds the finished stages, and says that the run did not end."""
        if self._unwritten and time.monotonic() >= self._write_at_s:
            began_s, self._unwritten = time.thread_time(), False
            write_files(self._conclude(True), self._output, "json")
            # Each write is of the whole result, so after every one of many short stages they would outlast the load.
            self._write_at_s = time.monotonic() + _PAUSE_PER_WRITE * (time.thread_time() - began_s)

    def _cancel(self, number: int, _frame: object) -> None:
        self._cancelled = True
        signal.signal(number, signal.SIG_DFL)

    def _keep_records(self, course: Course) -> None:
        if self._records:
            append_records(self._records, self._current.name, course)

    def _conclude(self, cancelled: bool) -> Result:
        return conclude(self._name, self._spec, list(self._targets.values()), cancelled)
