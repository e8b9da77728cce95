"""Reads the results and histories that a user names, and keeps a history in a file."""

import fcntl
import json
import os
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from latbench.errors import BadInput
from latbench.regression.gate import history_of
from latbench.regression.history import History, first_error, parse_history
from latbench.regression.record import retained_history
from latbench.result.run import MAX_RESULT_BYTES, Result
from latbench.spec.benchmark import BenchmarkSpec


def _read_json(path: Path) -> object:
    try:
        with (path / "result.json" if path.is_dir() else path).open("rb") as file:
            # A pipe reports a size of 0, so what is read is limited too.
            too_large = os.fstat(file.fileno()).st_size > MAX_RESULT_BYTES
            if too_large or len(content := file.read(MAX_RESULT_BYTES + 1)) > MAX_RESULT_BYTES:
                raise BadInput(f"{path}: larger than the limit of {MAX_RESULT_BYTES >> 20} MiB")
        return json.loads(content)
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not JSON ({error}); name a result.json or an exported history") from None


def _parse_result(document: object, path: Path) -> Result:
    try:
        result = Result.model_validate(document)
        BenchmarkSpec.model_validate(result.spec)
    except ValidationError as error:
        found = first_error(error)
        raise BadInput(f"{path}: not a result that this latbench can read ({found}); name a result.json") from None
    return result


def read_result(path: Path) -> Result:
    """A result.json, or the directory that holds one."""
    return _parse_result(_read_json(path), path)


def read_history(paths: list[Path]) -> History:
    """Results and exported histories, as one history."""
    runs = []
    for path in paths:
        document = _read_json(path)
        if isinstance(document, dict) and "formatVersion" in document:
            runs += parse_history(document, str(path)).runs
        else:
            runs += history_of([_parse_result(document, path)]).runs
    return History().merged(runs)


def change_history_file(path: Path, change: Callable[[History], History]) -> History:
    """Creates the file if there is none. It is replaced whole, and by one process at a time."""
    real = path.resolve()
    if real.is_dir():
        raise BadInput(f"{path} is a folder; name a history file, which is created if there is none")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with real.with_name(f".{real.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = parse_history(_read_json(path), str(path)) if real.exists() else History()
            history = retained_history(change(stored))
            partial = real.with_name(f".{real.name}.partial")
            partial.write_text(history.exported(), encoding="utf-8")
            partial.replace(real)
    except OSError as error:
        raise BadInput(f"cannot write to {path}: {error.strerror}") from None
    return history
