"""Standard output and error that never raise, so that a full disk or a closed terminal does not end a run."""

import io
import sys
from typing import Any, TextIO


class _Descriptor(io.FileIO):
    """Remembers a failed write, and reports it as a success."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:  # A reader that closes the pipe, as head does, wants no more output.
            return len(data)
        except OSError as error:
            self.failure = error
            return len(data)


def _guarded(stream: TextIO) -> tuple[TextIO, _Descriptor]:
    descriptor = _Descriptor(stream.fileno(), "w", closefd=False)
    text = io.TextIOWrapper(io.BufferedWriter(descriptor), stream.encoding, "backslashreplace", line_buffering=True)
    return text, descriptor


class GuardedStreams:
    """Creating one replaces sys.stdout and sys.stderr. Either is None in a process that was started without it."""

    def __init__(self) -> None:
        self._stdout: _Descriptor | None = None
        if sys.stdout:
            sys.stdout, self._stdout = _guarded(sys.stdout)
        if sys.stderr:
            sys.stderr, _ = _guarded(sys.stderr)

    def stdout_failure(self) -> OSError | None:
        """Why some of the output was lost, if any was."""
        if not self._stdout:
            return None
        sys.stdout.flush()
        return self._stdout.failure
