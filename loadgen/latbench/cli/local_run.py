"""The driver of a local run: it shows progress, keeps the output folder up to date and handles Ctrl-C."""

import os
import secrets
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from latbench.analysis.group_run import GroupRun
from latbench.archive import UploadFailed, run_folder, upload
from latbench.cli.display import show_result
from latbench.cli.local_config import local_config
from latbench.cli.local_gate import LocalGate
from latbench.cli.local_rounds import LocalRounds
from latbench.cli.output import RECORDS_FILE, OutputFolder, exit_code
from latbench.cli.progress import ProgressDisplay, describe_progress
from latbench.driver import Allowance, Driver, Measurements, Progress, RunConfig, TargetState
from latbench.errors import BadInput, CannotMeasure
from latbench.redaction import literal_secrets, without_secrets
from latbench.regression.gate import GATE_REASONS
from latbench.report.records import append_records
from latbench.result.formatting import listed
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.budget import allowance_for
from latbench.verdict.build import build_result

Runner = Callable[[RunConfig, Driver, Callable[[GroupRun], None] | None], TargetResult]
_PAUSE_PER_WRITE = 10
"""After a write of the unfinished result, the next one waits this many times as long as the write took."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _handle_stop_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, handler)


def _create_records(output: OutputFolder) -> list[Path]:
    with output.file(RECORDS_FILE) as path:
        path.touch()
    return [path]


class LocalRun:
    def __init__(
        self, name: str, spec: BenchmarkSpec, folder: Path, keep_records: bool, gate: LocalGate | None = None
    ) -> None:
        if spec.baseline and not spec.baseline_target:
            raise BadInput(
                "baseline names an object in a cluster; remove it, and use --baseline or --history;"
                " or name a target as baseline.target"
            )
        if spec.rerun:
            raise BadInput("rerun keeps the measurements of a run in a cluster; remove it")
        archive = spec.archive
        if archive and (archive.persistent_volume_claim or archive.secret_ref):
            raise BadInput("archive names an object in a cluster; here, use a url, with credentials in the environment")
        self.name = name
        self._spec = spec
        self.cancelled = False
        self._configs = [local_config(spec, target, folder) for target in spec.targets]
        self._keeps_records = keep_records or bool(archive and archive.records)
        self._secrets = literal_secrets(spec.model_dump(mode="json", exclude_none=True))
        self._targets: dict[str, TargetResult] = {}
        self._rounds = LocalRounds(spec) if spec.baseline_target else None
        self._gate = gate
        self._is_confirming = False
        self._has_unwritten_stages = False
        self._write_failed = False
        self._next_write_s = 0.0
        self._display = ProgressDisplay()
        self._cleanup = ExitStack()

    def refuse_input_among(self, earlier_files: Iterable[Path]) -> None:
        """An earlier run's files are moved aside before the dataset or trace is read, so it must not be among them."""
        data_file = self._configs[0].data_file
        if data_file and Path(data_file).resolve() in map(Path.resolve, earlier_files):
            raise BadInput(
                f"--output: the run reads {data_file}, and writes a file of that name; choose another folder"
            )

    def measure(self, runner: Runner, output: OutputFolder) -> int:
        """Measures each target, writes the result, and returns the exit code."""
        started_at = datetime.now(UTC)
        self._output = self._requested_output = output
        _handle_stop_signals(self._cancel)
        with self._cleanup:
            if self._keeps_records:
                self._write(_create_records)
            with self._display:
                for config in self._turns():
                    if self.cancelled:
                        break
                    self._current, self._allowance = config.target_spec, self._allowance_of(config)
                    runner(config, self, self._keep_records if self._keeps_records else None)
            result = self._result(self.cancelled)
            if self._gate:
                result = self._gate.judge(result)
                self._record(self._gate, result)
            self._publish(result, started_at)
        return 3 if self._write_failed else exit_code(result.verdict)

    def _turns(self) -> Iterator[RunConfig]:
        yield from self._rounds.turns(self._configs) if self._rounds else self._configs
        if self._gate and not self.cancelled:
            judged = self._gate.judge(self._result(cancelled=False))
            for config in self._gate.confirmations(judged, self._configs):
                assert config.repeat and config.repeat.stages
                self._is_confirming = True
                self._display.print(
                    f"{config.target}: measuring {listed(config.repeat.stages)} again, to confirm a regression"
                )
                yield config

    def _record(self, gate: LocalGate, result: Result) -> None:
        try:
            gate.record(result)
        except BadInput as error:  # The result must still be written.
            self._display.print(f"latbench: the run is not in its history: {error}")
            self._write_failed = True

    def _allowance_of(self, config: RunConfig) -> Allowance:
        if self._gate and self._is_confirming:
            return self._gate.allowance(config, self._targets)
        if self._rounds:
            return self._rounds.allowance(config)
        finished = {name: target.spend for name, target in self._targets.items()}
        return allowance_for(self._spec, config.target_spec, time.time(), finished, {})

    @property
    def _current_title(self) -> str:
        if self._is_confirming:
            return f"{self._current.name} (confirmation)"
        return f"{self._current.name} (round {self._rounds.number})" if self._rounds else self._current.name

    def _publish(self, result: Result, started_at: datetime) -> None:
        # The result is saved and shown before the report is rendered, so that a fault in the report loses neither.
        self._write(lambda output: output.write(result, "json"))
        show_result(result)
        if self._gate and self._gate.history_file and result.verdict.reason in GATE_REASONS:
            self._display.print(f"To accept it: latbench history accept {shlex.quote(str(self._gate.history_file))}")
        files = self._write(lambda output: output.write(result, "json", "html"))
        if not files:
            self._display.print("The result and the report could not both be saved; keep the table above")
            return
        if self._output is not self._requested_output:
            self._requested_output.discard_result()
        self._display.print(f"Wrote result.json and report.html to {self._output.path}")
        if archive := self._spec.archive:
            records = [self._output.path / RECORDS_FILE] if archive.records else []
            self._archive(files + records, run_folder(str(archive.url), self.name, started_at, secrets.token_hex(4)))

    def _write(self, write: Callable[[OutputFolder], list[Path]]) -> list[Path]:
        """Returns the files written. If the output folder is full or gone, the run goes on in a temporary one."""
        try:
            return write(self._output)
        except CannotMeasure as error:
            if not self._write_failed:
                self._display.print(f"latbench: {error}")
            self._write_failed = True
        if self._output is self._requested_output:
            with suppress(OSError, BadInput, CannotMeasure):
                spare = OutputFolder(Path(tempfile.mkdtemp(prefix=f"latbench-{self.name}-")))
                self._output = self._cleanup.enter_context(spare)
                self._display.print(f"Writing to {spare.path} instead")
                if self._keeps_records:
                    self._move_records_to(spare)
                return write(spare)
        return []

    def _move_records_to(self, spare: OutputFolder) -> None:
        try:
            with self._requested_output.file(RECORDS_FILE) as path:
                shutil.move(path, spare.path)
        except CannotMeasure:
            self._display.print(f"{RECORDS_FILE} there lacks the requests that were recorded until now")
            _create_records(spare)

    def _archive(self, files: list[Path], folder: str) -> None:
        _handle_stop_signals(signal.SIG_DFL)
        try:
            upload(files, folder)
        except UploadFailed as error:
            self._display.print(f"Archive: failed, and the result is still in {self._output.path}: {error}")
        else:
            self._display.print(f"Archive: written to {folder}")

    def observe(self) -> TargetState:
        return TargetState(urls=[self._current.url or ""], allowance=self._allowance, cancel=self.cancelled)

    def show(self, progress: Progress) -> None:
        self._display.update(describe_progress(self._current_title, progress))
        self._write_finished_stages()

    def save(self, measurements: Measurements) -> None:
        target = measurements.target
        if target.name not in self._targets:
            for problem in target.problems:
                message = without_secrets(problem.stored(), self._secrets)["message"]
                self._display.print(f"{target.name}: {message}")
        if self._is_confirming:  # Its spend goes on from the first measurement's.
            first, second = self._targets[target.name], target.model_copy(update={"spend": None})
            target = first.model_copy(update={"confirmation": second, "spend": target.spend or first.spend})
        self._targets[target.name] = target
        if self._rounds:
            self._rounds.save(target)
        if target.stages and not measurements.finished:
            self._has_unwritten_stages = True
        self._write_finished_stages()

    def _write_finished_stages(self) -> None:
        """If this process is killed, the file holds the finished stages, and says that the run did not end."""
        if self._has_unwritten_stages and time.monotonic() >= self._next_write_s:
            self._has_unwritten_stages = False
            began_s = time.thread_time()
            self._write(lambda output: output.write(self._result(cancelled=True), "json"))
            # Each write is of the whole result. With many short stages, writing could take longer than the load.
            self._next_write_s = time.monotonic() + _PAUSE_PER_WRITE * (time.thread_time() - began_s)

    def _cancel(self, number: int, _frame: object) -> None:
        self.cancelled = True
        # Only a second Ctrl-C ends the process at once: `timeout` and a closing terminal send their signal twice.
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    def _keep_records(self, group_run: GroupRun) -> None:
        def append(output: OutputFolder) -> list[Path]:
            with output.file(RECORDS_FILE) as path:
                size = path.stat().st_size
                try:
                    append_records(path, self._current_title, group_run)
                except OSError:
                    os.truncate(path, size)  # These rows are written again elsewhere, and none may be there twice.
                    raise
            return [path]

        self._write(append)

    def _result(self, cancelled: bool) -> Result:
        if self._rounds:
            return self._rounds.result(self.name, cancelled)
        return build_result(self.name, self._spec, list(self._targets.values()), cancelled)
