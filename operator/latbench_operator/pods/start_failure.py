"""Finds in a server's log why it exited. An engine logs the cause first, and then tracebacks that only refer to it."""

import re

from latbench.engines import Launch, StartFailure
from latbench_operator.waits import Reason

REASONS = {
    "memory": Reason.SERVER_OUT_OF_MEMORY,
    "kv cache": Reason.KV_CACHE_TOO_SMALL,
    "context": Reason.CONTEXT_TOO_LONG,
    "argument": Reason.BAD_SERVER_ARGUMENT,
    "model": Reason.MODEL_UNAVAILABLE,
    "driver": Reason.DRIVER_TOO_OLD,
}
"""By the kind of a StartFailure."""
_MAX_LINE_CHARACTERS = 4096
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# As in `(EngineCore pid=71) ERROR 01-04 14:52:01 [core.py:1366] `, or PyTorch's `[rank0]: `.
_PREFIX = re.compile(r"(\(\w+ pid=\d+\) |\[rank\d+\]: ?|ERROR [-\d]+ [:\d]+ \[[^\]]*\] ?)*")
_ERROR = re.compile(r"[\w.]*(Error|Exception): \S|[\w .]+: error: |error: ")
_NEW_ENTRY = re.compile(r"Traceback|Process \S+:|DEBUG |INFO |WARNING |\[|\S+ \w*Warning: ")


def errors_in(log: str) -> list[str]:
    """Each error's message on one line, in the order of their first appearance."""
    errors: list[str] = []
    continues = False
    for written in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(written)
        line = written[prefix.end() if prefix else 0 :]
        if _ERROR.match(line):
            errors.append(line.strip())
            continues = True
        elif continues and line.strip() and not _NEW_ENTRY.match(line):
            if len(errors[-1]) < _MAX_LINE_CHARACTERS:
                errors[-1] += f" {line.strip()}"
        else:
            continues = False
    return list(dict.fromkeys(errors))


def known_cause(lines: list[str], launch: Launch) -> tuple[StartFailure, str] | None:
    """The cause, and the line that shows it."""
    for failure in launch.start_failures:
        for line in lines:
            if re.search(failure.pattern, line[:_MAX_LINE_CHARACTERS]):
                return failure, line
    return None
