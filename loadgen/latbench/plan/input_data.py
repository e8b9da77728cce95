"""The user's dataset or trace, less the rows that the model cannot take. What is left out is counted and explained."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from latbench.datasets.prompts import read_prompts
from latbench.datasets.rows import Message, Prompts, Row, Skipped, Turn, plain_text
from latbench.datasets.traces import Trace, read_trace
from latbench.errors import BadInput
from latbench.plan.commands import RequestTemplate, TraceColumns
from latbench.plan.lengths import quantiles_of
from latbench.plan.replay import trace_columns_of
from latbench.plan.request_classes import all_classes, classes_in, has_conversations
from latbench.plan.requests import DEFAULT_OUTPUT_TOKENS
from latbench.result.stage import Problem
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage

_FRAMING_TOKENS = 16  # our unique lead, and a turn's part of the chat template
_MIN_BYTES_PER_TOKEN = 3
_MAX_BYTES_PER_TOKEN = 16
_PROSE_BYTES_PER_TOKEN = 4.5
TokenCounter = Callable[[list[Message]], int | None]


@dataclass
class InputData:
    rows: list[Row] = field(default_factory=list)
    recording: TraceColumns | None = None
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
    spec: BenchmarkSpec,
    file: Prompts | Trace | None,
    context_tokens: int | None = None,
    count: TokenCounter = lambda _: None,
) -> InputData:
    """`context_tokens` is the model's context, where known."""
    if file is None:
        return InputData()
    input_data = InputData(digest=file.digest)
    left_out = [str(skipped) for skipped in file.skipped]
    if isinstance(file, Trace):
        left_out += _take_trace(input_data, spec, file, context_tokens)
    else:
        left_out += _take_rows(input_data, spec, file.rows, context_tokens, count)
    input_data.problems = [Problem(kind="RowsSkipped", effect="Note", message=message) for message in left_out]
    input_data.problems += [Problem(kind="File", effect="Note", message=note) for note in file.notes]
    return input_data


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
    tables = [quantiles_of(shape.output_tokens or DEFAULT_OUTPUT_TOKENS) for shape in all_classes(spec)]
    return max(table[len(table) // 2] for table in tables)


def long_prompt_tokens(template: RequestTemplate, input_data: InputData) -> int:
    """A conversation's last prompt: from the longest row of a prompt file, or else at the 99th percentile."""
    if input_data.recording:
        first_turn = np.percentile(np.frombuffer(input_data.recording.prompt_tokens, np.int32), 99)
    elif template.prompt_tokens:
        first_turn = np.percentile(template.prompt_tokens, 99)
    else:
        return max(_last_prompt_tokens(row, template) for row in input_data.rows)
    later_turn = np.median(template.output_tokens or [DEFAULT_OUTPUT_TOKENS]) + np.median(template.turn_tokens or [0])
    return round(first_turn + (template.turns - 1) * later_turn)


def _last_prompt_tokens(row: Row, template: RequestTemplate) -> int:
    follow_ups = row.follow_ups[: template.turns - 1]
    text_bytes = _size([*row.messages, *({"content": turn.content} for turn in follow_ups)])
    if template.output_tokens:
        replies = len(follow_ups) * template.output_tokens[len(template.output_tokens) // 2]
    else:
        answered: list[Row | Turn] = [row, *follow_ups]
        replies = sum(turn.output_tokens or DEFAULT_OUTPUT_TOKENS for turn in answered[:-1])
    return round(text_bytes / _PROSE_BYTES_PER_TOKEN) + replies


def _size(messages: list[Message]) -> int:
    return len(plain_text(messages).encode()) + _FRAMING_TOKENS * len(messages)


def _take_rows(
    input_data: InputData, spec: BenchmarkSpec, rows: list[Row], context_tokens: int | None, count: TokenCounter
) -> list[str]:
    if context_tokens is None:
        input_data.rows = rows
        return []
    shapes = [shape for shape in all_classes(spec) if shape.prompt_tokens is None]
    asked = max((quantiles_of(shape.output_tokens)[-1] for shape in shapes if shape.output_tokens), default=0)
    own_length = any(not shape.output_tokens for shape in shapes)
    most_turns = max((shape.conversation.turns for shape in shapes if shape.conversation), default=1)

    def reply_tokens(recorded: int | None) -> int:
        return max(asked, (recorded or DEFAULT_OUTPUT_TOKENS) if own_length else 0)

    too_long, shortened, estimated = [], [], False
    for row in rows:
        size, reply = _size(row.messages), reply_tokens(row.output_tokens)
        used = size // _MIN_BYTES_PER_TOKEN + 4 * _FRAMING_TOKENS
        # A token holds at least one byte, so most rows need no tokenizer.
        if size + 4 * _FRAMING_TOKENS + reply > context_tokens > size // _MAX_BYTES_PER_TOKEN:
            counted = count(row.messages)
            estimated |= counted is None
            used = used if counted is None else counted + _FRAMING_TOKENS
        if (used := used + reply) > context_tokens:
            too_long.append(row.line)
            continue
        for kept, turn in enumerate(row.follow_ups[: most_turns - 1]):
            used += _size([{"content": turn.content}]) // _MIN_BYTES_PER_TOKEN + _FRAMING_TOKENS
            if (used := used + reply_tokens(turn.output_tokens)) > context_tokens:
                shortened.append(row.line)
                row = replace(row, follow_ups=row.follow_ups[:kept])
                break
        input_data.rows.append(row)
    reason = f"prompt and reply exceed the model's context of {context_tokens:,} tokens"
    if not input_data.rows:
        raise BadInput(f"workload.dataset: no row can be sent, as {reason}")
    guess = f", going by {_MIN_BYTES_PER_TOKEN} bytes a token"
    found = [(too_long, reason + guess * estimated), (shortened, f"later turns only, where {reason}{guess}")]
    return [str(Skipped(why, len(lines), sorted(lines)[:3])) for lines, why in found if lines]


def _take_trace(input_data: InputData, spec: BenchmarkSpec, trace: Trace, context_tokens: int | None) -> list[str]:
    replay = spec.load.replay
    assert replay
    fits = trace.prompt_tokens.astype(np.int64) + trace.output_tokens <= (context_tokens or np.inf)
    reason = f"prompt and reply exceed the model's context of {context_tokens or 0:,} tokens"
    if not fits.any():
        raise BadInput(f"load.replay: no row can be sent, as {reason}")
    input_data.recording = trace_columns_of(trace, fits, replay.speed)
    at_s = np.frombuffer(input_data.recording.at_s)
    whole_s = max(float(at_s[-1]) * (1 + 1 / len(at_s)), 0.01)
    input_data.seconds = min(replay.duration.seconds / replay.speed, whole_s) if replay.duration else whole_s
    return [] if fits.all() else [f"{len(fits) - len(at_s):,} of the trace's rows skipped: {reason}"]
