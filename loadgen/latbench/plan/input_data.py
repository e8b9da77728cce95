"""The user's dataset or trace, less the rows that the model cannot take. What is left out is counted and explained."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from latbench.datasets.prompts import read_prompts
from latbench.datasets.rows import Message, Prompts, Row, Skipped, Turn
from latbench.datasets.traces import Trace, read_trace
from latbench.errors import BadInput
from latbench.plan.commands import Mold, Recording
from latbench.plan.lengths import table_of
from latbench.plan.replay import recording_of
from latbench.plan.request_classes import all_classes, classes_in, has_conversations
from latbench.plan.requests import DEFAULT_OUTPUT_TOKENS, plain_text
from latbench.result.stage import Problem
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage

_FRAMING_TOKENS = 16  # our unique lead, and a turn's part of the chat template
_FEWEST_BYTES_PER_TOKEN = 3
_MOST_BYTES_PER_TOKEN = 16
_PROSE_BYTES_PER_TOKEN = 4.5
TokenCounter = Callable[[list[Message]], int | None]


@dataclass
class Material:
    rows: list[Row] = field(default_factory=list)
    recording: Recording | None = None
    seconds: float = 0
    """How long the replay lasts."""
    digest: str | None = None
    problems: list[Problem] = field(default_factory=list)


def read_file(spec: BenchmarkSpec, location: str | None) -> Prompts | Trace | None:
    if location is None:
        return None
    if replay := spec.load.replay:
        duration_s = replay.duration.seconds if replay.duration else None
        return read_trace(location, replay.start_seconds, duration_s, replay.trace.time_unit)
    return read_prompts(location, spec.load.seed, conversations=has_conversations(spec))


def prepare(
    spec: BenchmarkSpec, file: Prompts | Trace | None, room: int | None = None, count: TokenCounter = lambda _: None
) -> Material:
    """`room` is the model's context, where known."""
    if file is None:
        return Material()
    material = Material(digest=file.digest)
    left_out = [str(skipped) for skipped in file.skipped]
    if isinstance(file, Trace):
        left_out += _take_trace(material, spec, file, room)
    else:
        left_out += _take_rows(material, spec, file.rows, room, count)
    material.problems = [Problem(kind="RowsSkipped", effect="Note", message=message) for message in left_out]
    material.problems += [Problem(kind="File", effect="Note", message=note) for note in file.notes]
    return material


def check_replay_rate(spec: BenchmarkSpec, replay: Stage, max_rate: float) -> None:
    """With conversations, each row of the trace starts one, and the cap counts every turn."""
    turns = max(shape.conversation.turns if shape.conversation else 1 for shape in classes_in(spec, None))
    rate = (replay.rate or 0) * turns
    if rate > max_rate:
        raise BadInput(
            f"load.replay: its mean rate of {rate:.4g} requests/s, counting every turn, is over the administrator's"
            f" cap of {max_rate:g}; lower its speed"
        )


def usual_output_tokens(spec: BenchmarkSpec) -> int:
    """The largest median of any class. A server that refuses this limit cannot be measured."""
    tables = [table_of(shape.output_tokens or DEFAULT_OUTPUT_TOKENS) for shape in all_classes(spec)]
    return max(table[len(table) // 2] for table in tables)


def long_prompt_tokens(mold: Mold, material: Material) -> int:
    """A conversation's last prompt: from the longest row of a prompt file, or else at the 99th percentile."""
    if material.recording:
        first_turn = np.percentile(np.frombuffer(material.recording.prompt_tokens, np.int32), 99)
    elif mold.prompt_tokens:
        first_turn = np.percentile(mold.prompt_tokens, 99)
    else:
        return max(_last_prompt_tokens(row, mold) for row in material.rows)
    later_turn = np.median(mold.output_tokens or [DEFAULT_OUTPUT_TOKENS]) + np.median(mold.turn_tokens or [0])
    return round(first_turn + (mold.turns - 1) * later_turn)


def _last_prompt_tokens(row: Row, mold: Mold) -> int:
    follow_ups = row.follow_ups[: mold.turns - 1]
    text_bytes = _size([*row.messages, *({"content": turn.content} for turn in follow_ups)])
    if mold.output_tokens:
        replies = len(follow_ups) * mold.output_tokens[len(mold.output_tokens) // 2]
    else:
        answered: list[Row | Turn] = [row, *follow_ups]
        replies = sum(turn.output_tokens or DEFAULT_OUTPUT_TOKENS for turn in answered[:-1])
    return round(text_bytes / _PROSE_BYTES_PER_TOKEN) + replies


def _size(messages: list[Message]) -> int:
    return len(plain_text(messages).encode()) + _FRAMING_TOKENS * len(messages)


def _take_rows(
    material: Material, spec: BenchmarkSpec, rows: list[Row], room: int | None, count: TokenCounter
) -> list[str]:
    if room is None:
        material.rows = rows
        return []
    shapes = [shape for shape in all_classes(spec) if shape.prompt_tokens is None]
    asked = max((table_of(shape.output_tokens)[-1] for shape in shapes if shape.output_tokens), default=0)
    own_length = any(not shape.output_tokens for shape in shapes)
    most_turns = max((shape.conversation.turns for shape in shapes if shape.conversation), default=1)

    def reply_tokens(recorded: int | None) -> int:
        return max(asked, (recorded or DEFAULT_OUTPUT_TOKENS) if own_length else 0)

    too_long, shortened, estimated = [], [], False
    for row in rows:
        size, reply = _size(row.messages), reply_tokens(row.output_tokens)
        used = size // _FEWEST_BYTES_PER_TOKEN + 4 * _FRAMING_TOKENS
        # A token holds at least one byte, so most rows need no tokenizer.
        if size + 4 * _FRAMING_TOKENS + reply > room > size // _MOST_BYTES_PER_TOKEN:
            counted = count(row.messages)
            estimated |= counted is None
            used = used if counted is None else counted + _FRAMING_TOKENS
        if (used := used + reply) > room:
            too_long.append(row.line)
            continue
        for kept, turn in enumerate(row.follow_ups[: most_turns - 1]):
            used += _size([{"content": turn.content}]) // _FEWEST_BYTES_PER_TOKEN + _FRAMING_TOKENS
            if (used := used + reply_tokens(turn.output_tokens)) > room:
                shortened.append(row.line)
                row = replace(row, follow_ups=row.follow_ups[:kept])
                break
        material.rows.append(row)
    reason = f"prompt and reply exceed the model's context of {room:,} tokens"
    if not material.rows:
        raise BadInput(f"workload.dataset: no row can be sent, as {reason}")
    guess = f", going by {_FEWEST_BYTES_PER_TOKEN} bytes a token"
    found = [(too_long, reason + guess * estimated), (shortened, f"later turns only, where {reason}{guess}")]
    return [str(Skipped(why, len(lines), sorted(lines)[:3])) for lines, why in found if lines]


def _take_trace(material: Material, spec: BenchmarkSpec, trace: Trace, room: int | None) -> list[str]:
    replay = spec.load.replay
    assert replay
    fits = trace.prompt_tokens.astype(np.int64) + trace.output_tokens <= (room or np.inf)
    reason = f"prompt and reply exceed the model's context of {room or 0:,} tokens"
    if not fits.any():
        raise BadInput(f"load.replay: no row can be sent, as {reason}")
    material.recording = recording_of(trace, fits, replay.speed)
    at_s = np.frombuffer(material.recording.at_s)
    whole_s = max(float(at_s[-1]) * (1 + 1 / len(at_s)), 0.01)
    material.seconds = min(replay.duration.seconds / replay.speed, whole_s) if replay.duration else whole_s
    return [] if fits.all() else [f"{len(fits) - len(at_s):,} of the trace's rows skipped: {reason}"]
