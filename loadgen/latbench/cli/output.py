"""What a run leaves behind: its folder of files, and its exit code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latbench.errors import BadInput
from latbench.export.formats import FORMATS
from latbench.result.run import EXIT_CODES, Result, Verdict


def exit_code(verdict: Verdict) -> int:
    return 2 if verdict.reason in ("BadInput", "InvalidSpec") else EXIT_CODES[verdict.phase]


@contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    try:
        yield folder / ".partial"
    except OSError as error:
        raise BadInput(f"--output: cannot write to {folder}: {error.strerror}") from None


def prepare_folder(folder: Path) -> None:
    """Finds out before the run whether its result can be written."""
    with _partial_file(folder) as probe:
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()


def write_files(result: Result, folder: Path, *formats: str) -> list[Path]:
    """Each file is whole, or as it was before."""
    written = []
    with _partial_file(folder) as partial:
        for form in (FORMATS[name] for name in formats):
            partial.write_text(form.render(result), encoding="utf-8")
            written.append(partial.replace(folder / form.file_name))
    return written
