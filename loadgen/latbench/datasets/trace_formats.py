"""Recognises a trace's format by the names of its columns."""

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
    """Of times that are numbers, where the format settles it."""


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


def format_of(names: list[str]) -> TraceFormat | None:
    """`names` are plain names."""
    for form in _FORMATS:
        if all(plain_name(column) in names for column in form.columns):
            return form
    units = {column + suffix: unit for column in _TIME_COLUMNS for suffix, unit in _UNIT_SUFFIXES.items()}
    time, prompt, output = (
        next((column for column in choices if plain_name(column) in names), None)
        for choices in (units, _PROMPT_COLUMNS, _OUTPUT_COLUMNS)
    )
    if not (time and prompt and output):
        return None
    return TraceFormat("request log", (time, prompt, output), units[time])


def unknown_format(line: int, found: object) -> BadInput:
    known = "; or ".join(f"{', '.join(form.columns)} ({form.name})" for form in _FORMATS if len(form.columns) == 3)
    return BadInput(f"line {line}: found {quote(found)}; a trace needs the columns {known}")
