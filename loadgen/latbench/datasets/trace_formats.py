"""Recognises a trace's format by the names of its columns."""

from collections.abc import Iterable
from typing import NamedTuple

from latbench.datasets.source import quote
from latbench.datasets.tables import plain_name
from latbench.errors import BadInput
from latbench.spec.workload import TimeUnit


class TraceFormat(NamedTuple):
    name: str
    columns: tuple[str, ...]
    """The time, the prompt's length and the reply's length, and then any that only mark the format."""
    unit: TimeUnit | None
    """The unit of numeric times, where the format fixes it."""


MOONCAKE = TraceFormat("Mooncake", ("timestamp", "input_length", "output_length"), None)
_FORMATS = (
    TraceFormat("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), None),
    TraceFormat("Bailian", (*MOONCAKE.columns, "chat_id", "parent_chat_id"), "Seconds"),
    MOONCAKE,
    TraceFormat("BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), "Seconds"),
    TraceFormat("Vidur", ("arrived_at", "num_prefill_tokens", "num_decode_tokens"), "Seconds"),
)
_TIME_COLUMNS = ("timestamp", "time", "arrival_time", "start_time", "created_at")
_UNIT_SUFFIXES: dict[str, TimeUnit | None] = {
    "": None,
    "_s": None,  # Without its underscore, this is also a plural.
    "_sec": "Seconds",
    "_seconds": "Seconds",
    "_ms": "Milliseconds",
    "_us": "Microseconds",
    "_ns": "Nanoseconds",
}
_PROMPT_COLUMNS = ("input_length", "input_tokens", "prompt_tokens")
_OUTPUT_COLUMNS = ("output_length", "output_tokens", "completion_tokens")


def _first_present(columns: Iterable[str], names: list[str]) -> str | None:
    return next((column for column in columns if plain_name(column) in names), None)


def format_of(names: list[str]) -> TraceFormat | None:
    """The format that has these columns, whose names are as `plain_name` gives them."""
    for trace_format in _FORMATS:
        if all(plain_name(column) in names for column in trace_format.columns):
            return trace_format
    units = {column + suffix: unit for column in _TIME_COLUMNS for suffix, unit in _UNIT_SUFFIXES.items()}
    time = _first_present(units, names)
    prompt = _first_present(_PROMPT_COLUMNS, names)
    output = _first_present(_OUTPUT_COLUMNS, names)
    if not (time and prompt and output):
        return None
    return TraceFormat("request log", (time, prompt, output), units[time])


def unknown_format_error(line: int, found: object) -> BadInput:
    plain_formats = [each for each in _FORMATS if len(each.columns) == 3]
    known = "; or ".join(f"{', '.join(each.columns)} ({each.name})" for each in plain_formats)
    return BadInput(f"line {line}: found {quote(found)}; a trace needs the columns {known}")
