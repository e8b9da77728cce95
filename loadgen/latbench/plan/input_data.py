"""Loads the user's dataset or trace, and leaves out the rows that exceed the model's context, with a note."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from latbench.datasets.prompts import read_prompts
from latbench.datasets.rows import DEFAULT_OUTPUT_TOKENS, Message, Prompts, Row, Skipped, Turn, plain_text
from latbench.datasets.sessions import read_sessions
from latbench.datasets.steps import Recording
from latbench.datasets.traces import Trace, read_trace
from latbench.errors import BadInput
from latbench.plan.commands import RequestTemplate, TraceColumns
from latbench.plan.lengths import median_of, output_quantiles, quantiles_of
from latbench.plan.recorded import fit_recording
from latbench.plan.replay import trace_columns_of
from latbench.plan.request_classes import all_classes, classes_in, has_conversations, query_tokens_of, turns_of
from latbench.plan.requests import FRAMING_TOKENS
from latbench.reasons import ProblemKind
from latbench.result.stage import Problem
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage

_TEMPLATE_TOKENS = 4 * FRAMING_TOKENS  # an allowance for the rest of the chat template
_MIN_BYTES_PER_TOKEN = 3
_MAX_BYTES_PER_TOKEN = 16
_PROSE_BYTES_PER_TOKEN = 4.5
_MIN_REPLAY_S = 0.01
TokenCounter = Callable[[list[Message]], int | None]
_kept_prompts, _kept_sessions = lru_cache(maxsize=1)(read_prompts), lru_cache(maxsize=1)(read_sessions)


@dataclass
class InputData:
    rows: list[Row] = field(default_factory=list)
    trace_columns: TraceColumns | None = None
    recording: Recording | None = None
    seconds: float = 0
    """How long the replay lasts."""
    digest: str | None = None
    problems: list[Problem] = field(default_factory=list)


def read_file(spec: BenchmarkSpec, location: str | None, keep: bool = False) -> Prompts | Trace | Recording | None:
    """With `keep`, the next target gets the same rows with no new reading. A trace is too large to keep."""
    if location is None:
        return None
    if replay := spec.load.replay:
        duration_s = replay.duration.seconds if replay.duration else None
        return read_trace(location, replay.start_seconds, duration_s, replay.trace.time_unit)
    if sessions := spec.workload.sessions:
        return (_kept_sessions if keep else read_sessions)(location, sessions.max_pause.seconds)
    return (_kept_prompts if keep else read_prompts)(location, spec.load.seed, conversations=has_conversations(spec))


def _check_history_can_be_stored(spec: BenchmarkSpec, recording: Recording) -> None:
    is_stored = any(each.conversation and each.conversation.previous_response_id for each in all_classes(spec))
    if is_stored and not any(step.added_tokens for step in recording.steps):
        raise BadInput(
            f"workload.sessions: each request of these {recording.format} is sent whole, and continues no stored"
            " response; remove conversation.previousResponseId"
        )


def prepare(
    spec: BenchmarkSpec,
    file: Prompts | Trace | Recording | None,
    context_tokens: int | None = None,
    count_tokens: TokenCounter = lambda _: None,
) -> InputData:
    """The rows that fit `context_tokens`, which is the model's context where that is known."""
    if file is None:
        return InputData()
    input_data = InputData(digest=file.digest)
    left_out = [str(skipped) for skipped in file.skipped]
    if isinstance(file, Trace):
        left_out += _take_trace(input_data, spec, file, context_tokens)
    elif isinstance(file, Recording):
        _check_history_can_be_stored(spec, file)
        input_data.recording, notes = fit_recording(file, context_tokens, spec.load.seed)
        left_out += notes
    else:
        left_out += _take_rows(input_data, spec, file.rows, context_tokens, count_tokens)
    input_data.problems = [Problem.of(ProblemKind.ROWS_SKIPPED, message) for message in left_out]
    input_data.problems += [Problem.of(ProblemKind.FILE, note) for note in file.notes]
    return input_data


def check_replay_rate(spec: BenchmarkSpec, replay: Stage, max_rate: float) -> None:
    """With conversations, each row of the trace starts one, and the cap counts every turn."""
    turns = max(turns_of(request_class) for request_class in classes_in(spec, None))
    rate = (replay.rate or 0) * turns
    if rate > max_rate:
        raise BadInput(
            f"load.replay: its mean rate of {rate:.4g} requests/s, counting every turn, is over the administrator's"
            f" cap of {max_rate:g}; lower its speed"
        )


def usual_output_tokens(spec: BenchmarkSpec) -> int:
    """The largest median of any class. A server that refuses this limit cannot be measured."""
    return max(median_of(output_quantiles(request_class)) for request_class in all_classes(spec))


def long_prompt_tokens(template: RequestTemplate, input_data: InputData) -> int:
    """The length of a conversation's last prompt: for a prompt file's longest row, or else at the 99th percentile."""
    if input_data.trace_columns:
        first_turn = np.percentile(np.frombuffer(input_data.trace_columns.prompt_tokens, np.int32), 99)
    elif template.prompt_tokens:
        first_turn = np.percentile(template.prompt_tokens, 99)
    else:
        return max(_last_prompt_tokens(row, template) for row in input_data.rows)
    if template.is_recorded:
        return round(first_turn)
    later_turn = np.median(template.output_tokens or [DEFAULT_OUTPUT_TOKENS]) + np.median(template.turn_tokens or [0])
    last_turn = first_turn + (template.long_turns - 1) * later_turn
    return round(min(last_turn, template.compact_at_tokens or last_turn))


def _last_prompt_tokens(row: Row, template: RequestTemplate) -> int:
    follow_ups = row.follow_ups[: template.turns - 1]
    text_bytes = _size_bytes([*row.messages, *({"content": turn.content} for turn in follow_ups)])
    if template.output_tokens:
        replies = len(follow_ups) * median_of(template.output_tokens)
    else:
        answered: list[Row | Turn] = [row, *follow_ups]
        replies = sum(turn.output_tokens or DEFAULT_OUTPUT_TOKENS for turn in answered[:-1])
    return round(text_bytes / _PROSE_BYTES_PER_TOKEN) + replies


def _size_bytes(messages: list[Message]) -> int:
    return len(plain_text(messages).encode()) + FRAMING_TOKENS * len(messages)


def _take_rows(
    input_data: InputData, spec: BenchmarkSpec, rows: list[Row], context_tokens: int | None, count_tokens: TokenCounter
) -> list[str]:
    """Adds the rows that fit to `input_data`, and returns a note for each kind of row that was left out."""
    if context_tokens is None:
        input_data.rows = rows
        return []
    classes = [request_class for request_class in all_classes(spec) if request_class.prompt_tokens is None]
    max_set_tokens = max((quantiles_of(each.output_tokens)[-1] for each in classes if each.output_tokens), default=0)
    uses_recorded_lengths = any(not request_class.output_tokens for request_class in classes)
    max_turns = max(map(turns_of, classes), default=1)
    query_tokens = max((query_tokens_of(spec, each) for each in classes), default=0)

    def reply_tokens(recorded_tokens: int | None) -> int:
        if spec.workload.is_pooling:
            return query_tokens
        if uses_recorded_lengths:
            return max(max_set_tokens, recorded_tokens or DEFAULT_OUTPUT_TOKENS)
        return max_set_tokens

    too_long_lines: list[int] = []
    shortened_lines: list[int] = []
    was_estimated = False
    for row in rows:
        size_bytes = _size_bytes(row.messages)
        prompt_tokens = size_bytes // _MIN_BYTES_PER_TOKEN + _TEMPLATE_TOKENS
        # A token holds at least one byte, so most rows need no tokenizer.
        surely_fits = size_bytes + _TEMPLATE_TOKENS + reply_tokens(row.output_tokens) <= context_tokens
        cannot_fit = size_bytes // _MAX_BYTES_PER_TOKEN >= context_tokens
        if not surely_fits and not cannot_fit:
            counted_tokens = count_tokens(row.messages)
            if counted_tokens is None:
                was_estimated = True
            else:
                prompt_tokens = counted_tokens + FRAMING_TOKENS
        used_tokens = prompt_tokens + reply_tokens(row.output_tokens)
        if used_tokens > context_tokens:
            too_long_lines.append(row.line)
            continue
        for index, turn in enumerate(row.follow_ups[: max_turns - 1]):
            used_tokens += _size_bytes([{"content": turn.content}]) // _MIN_BYTES_PER_TOKEN + FRAMING_TOKENS
            used_tokens += reply_tokens(turn.output_tokens)
            if used_tokens > context_tokens:
                shortened_lines.append(row.line)
                row = replace(row, follow_ups=row.follow_ups[:index])
                break
        input_data.rows.append(row)

    reason = _exceeds_context(context_tokens)
    if not input_data.rows:
        raise BadInput(f"workload.dataset: no row can be sent, as {reason}")
    estimated_reason = f"{reason}, going by {_MIN_BYTES_PER_TOKEN} bytes a token"
    notes = []
    if too_long_lines:
        notes.append(_skipped_note(estimated_reason if was_estimated else reason, too_long_lines))
    if shortened_lines:
        notes.append(_skipped_note(f"later turns only, where {estimated_reason}", shortened_lines))
    return notes


def _take_trace(input_data: InputData, spec: BenchmarkSpec, trace: Trace, context_tokens: int | None) -> list[str]:
    """Adds the rows that fit to `input_data`, and returns a note if any were left out."""
    replay = spec.load.replay
    assert replay
    reply_tokens = 0 if spec.workload.is_pooling else trace.output_tokens
    fits = trace.prompt_tokens.astype(np.int64) + reply_tokens <= (context_tokens or np.inf)
    reason = _exceeds_context(context_tokens or 0)
    if not fits.any():
        raise BadInput(f"load.replay: no row can be sent, as {reason}")
    input_data.trace_columns = trace_columns_of(trace, fits, replay.speed)
    at_s = np.frombuffer(input_data.trace_columns.at_s)
    # The replay ends one mean gap after its last row.
    input_data.seconds = max(float(at_s[-1]) * (1 + 1 / len(at_s)), _MIN_REPLAY_S)
    if replay.duration:
        input_data.seconds = min(input_data.seconds, replay.duration.seconds / replay.speed)
    return [] if fits.all() else [f"{len(fits) - len(at_s):,} of the trace's rows skipped: {reason}"]


def _exceeds_context(context_tokens: int) -> str:
    return f"prompt and reply exceed the model's context of {context_tokens:,} tokens"


def _skipped_note(reason: str, lines: list[int]) -> str:
    return str(Skipped(reason, len(lines), sorted(lines)[:3]))
