"""Writes a run's files and gives its exit code. An earlier result is moved aside, and never overwritten."""

import errno
import fcntl
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Self

from typer import echo

from latbench.errors import BadInput, CannotMeasure
from latbench.reasons import FaultReason
from latbench.report.formats import FORMATS
from latbench.result.run import EXIT_CODES, Result, Verdict

RECORDS_FILE = "records.csv"
_RESULT_FILE = FORMATS["json"].file_name
_RUN_FILES = (*(each.file_name for each in FORMATS.values()), RECORDS_FILE)
_PARTIAL_FILE = ".partial"
# How a result, an exported history and the records begin. Unlike a report, they cannot be made again.
_MEASURED_DATA = re.compile(rb'\s*\{\s*"(schemaVersion|formatVersion)"|target,stage,phase,')
_STORAGE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def exit_code(verdict: Verdict) -> int:
    return 2 if verdict.reason in (FaultReason.BAD_INPUT, FaultReason.INVALID_SPEC) else EXIT_CODES[verdict.phase]


def _cannot_write(path: Path, error: OSError) -> CannotMeasure:
    return CannotMeasure(FaultReason.CANNOT_WRITE, f"cannot write to {path}: {error.strerror}")


@contextmanager
def _first_access(path: Path) -> Iterator[None]:
    """Reports a path that cannot be written as bad input, unless its disk is full or broken."""
    try:
        yield
    except OSError as error:
        if error.errno in _STORAGE_FAULTS:
            raise _cannot_write(path, error) from None
        raise BadInput(f"--output: cannot write to {path}: {error.strerror}") from None


def new_dated_folder(parent: Path, unix_time: float) -> Path:
    """Creates a folder that is named for the local time, and that no other process has."""
    name = time.strftime("%Y%m%d-%H%M%S", time.localtime(unix_time))
    folder = parent / name
    numbers = itertools.count(2)
    with _first_access(parent):
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                folder.mkdir()
                return folder
            except FileExistsError:
                folder = parent / f"{name}-{next(numbers)}"


def run_files_in(folder: Path) -> list[Path]:
    return [folder / name for name in _RUN_FILES if os.path.lexists(folder / name)]


def _move_aside(files: list[Path]) -> None:
    if files:
        destination = new_dated_folder(files[0].parent / "previous", files[0].lstat().st_mtime)
        for file in files:
            file.rename(destination / file.name)
        echo(f"Moved the earlier {', '.join(file.name for file in files)} to {destination}", err=True)


def _holds_other_measurements(path: Path, content: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        existing = file.read(len(content) + 100)
    return existing != content and bool(_MEASURED_DATA.match(existing))


def write_file(path: Path, text: str) -> None:
    """Replaces a report, but moves a result, a history or records aside first."""
    content = text.encode()
    with _first_access(path):
        if _holds_other_measurements(path, content):
            real = path.resolve()
            _move_aside(run_files_in(real.parent) if real.name == _RESULT_FILE else [real])
        path.write_bytes(content)


class OutputFolder:
    """A folder that holds the files of one run. Entering it locks it, and moves an earlier run's files aside."""

    def __init__(self, path: Path, keep_records: bool = False) -> None:
        self.path = path
        self._keep_records = keep_records

    def __enter__(self) -> Self:
        prepare_folder(self.path)
        with _first_access(self.path):
            self._descriptor = os.open(self.path, os.O_RDONLY)
            try:
                self._lock()
                earlier = run_files_in(self.path)
                if self._keep_records:
                    earlier = [file for file in earlier if file.name != RECORDS_FILE]
                _move_aside(earlier)
            except BaseException:
                os.close(self._descriptor)
                raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _lock(self) -> None:
        """The kernel releases the lock however this process ends."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "choose another folder, or wait for it to end"
            raise BadInput(f"--output: another latbench is writing to {self.path}; {advice}") from None

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """The path of a file to write. A failure to write it raises CannotMeasure."""
        try:
            # A folder that was deleted and made again is not locked by this run, and may be another's.
            if not os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                raise FileNotFoundError(errno.ENOENT, "the folder was replaced")
            yield self.path / name
        except OSError as error:
            raise _cannot_write(self.path, error) from None

    def write(self, result: Result, *formats: str) -> list[Path]:
        """Writes each file atomically, and returns their paths."""
        written = []
        for name in formats:
            text = FORMATS[name].render(result)
            with self.file(_PARTIAL_FILE) as partial:
                try:
                    partial.write_text(text, encoding="utf-8")
                    written.append(partial.replace(self.path / FORMATS[name].file_name))
                finally:
                    partial.unlink(missing_ok=True)
        return written

    def discard_result(self) -> None:
        """Deletes the unfinished result, once the finished one has been written to another folder."""
        with suppress(CannotMeasure), self.file(_RESULT_FILE) as path:
            path.unlink(missing_ok=True)


def prepare_folder(folder: Path) -> None:
    """Finds out before a run whether its result can be written."""
    with _first_access(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\n")


def _holds_same_run(folder: Path, result: Result) -> bool:
    try:
        stored = json.loads((folder / _RESULT_FILE).read_bytes())
        return bool(
            stored["name"] == result.name and datetime.fromisoformat(stored["finishedAt"]) == result.finished_at
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write_files(result: Result, folder: Path, *formats: str) -> list[Path]:
    """Writes a result to a folder. If the folder holds the same run, as after `latbench compare`, its records stay."""
    with OutputFolder(folder, keep_records=_holds_same_run(folder, result)) as output:
        return output.write(result, *formats)
