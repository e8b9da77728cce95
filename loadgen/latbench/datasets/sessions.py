"""Reads a file of recorded sessions, and works out which of their prompts start alike."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain, count

import msgspec

from latbench.datasets.dag_sessions import DAG_FIELDS, dag_sessions
from latbench.datasets.objects import is_json, read_objects
from latbench.datasets.otel_sessions import OTEL_FIELDS, otel_sessions
from latbench.datasets.parquet import Parquet
from latbench.datasets.rows import BYTES_PER_TOKEN, SkipCounter
from latbench.datasets.session_layouts import (
    MOONCAKE_FIELDS,
    WEKA_FIELDS,
    ParsedSession,
    mooncake_sessions,
    weka_sessions,
)
from latbench.datasets.source import Text, open_file, quote
from latbench.datasets.steps import NO_SOURCE, RecordedSession, Recording, Step
from latbench.errors import BadInput
from latbench.spec.workload import MAX_TOKENS, MAX_TURNS

MAX_STEPS = 200_000
_MAX_SHARED_BLOCKS = 2_000_000
_LAYOUTS = (
    f"sessions are JSON objects with {WEKA_FIELDS} (Weka); with {MOONCAKE_FIELDS} (Mooncake);"
    f" with {OTEL_FIELDS} (OpenTelemetry); or with {DAG_FIELDS} (dag_jsonl)"
)
_Owners = dict[int, tuple[int, int]]
"""For each run of blocks, the first step that starts with it, and the tokens that it has there."""


def _parse(file: Text | Parquet) -> tuple[str, Iterator[ParsedSession]]:
    if isinstance(file, Parquet):
        rows = file.rows(file.columns)
    elif is_json(file):
        rows = read_objects(file)
    else:
        first_line = file.head.strip().partition("\n")[0]
        raise BadInput(f"line 1: found {quote(first_line)}; {_LAYOUTS}")
    line, first = next(rows, (1, {}))
    all_rows = chain([(line, first)], rows)
    if "requests" in first:
        return "Weka sessions", weka_sessions(all_rows)
    if "spans" in first:
        return "OpenTelemetry sessions", otel_sessions(all_rows)
    if "session_id" in first and ("turns" in first or "orchestrator" in first):
        return "dag_jsonl sessions", dag_sessions(all_rows, MAX_STEPS)
    if "session_id" in first:
        return "Mooncake sessions", mooncake_sessions(all_rows, MAX_STEPS)
    raise BadInput(f"line {line}: found {quote(list(first))}; {_LAYOUTS}. For single requests use load.replay")


def _link_prefix(steps: list[Step], blocks: list[int], ends: Iterable[int], block_tokens: int, owners: _Owners) -> None:
    """Finds the longest start that the last step shares. `ends` has the tokens up to the end of each block."""
    index, step = len(steps) - 1, steps[-1]
    run = block_tokens
    for block, end in zip(blocks, ends, strict=False):
        run = hash((run, block))
        owner, tokens = owners.setdefault(run, (index, end))
        if owner != index:
            step.source = owner
            step.shared_tokens = min(tokens, step.prompt_tokens, steps[owner].prompt_tokens)


def _mark_common(steps: list[Step], first_of_session: int) -> None:
    """Where the last step starts like another session, notes that in every step that gives that text."""
    step = steps[-1]
    source, tokens = step.source, step.shared_tokens
    while NO_SOURCE < source < first_of_session and steps[source].common_tokens < tokens:
        steps[source].common_tokens = tokens
        source, tokens = steps[source].source, min(tokens, steps[source].shared_tokens)


class _RecordingBuilder:
    def __init__(self, max_pause_s: float) -> None:
        self.recording = Recording([], [])
        self.skips = SkipCounter()
        self.shortened_pauses = 0
        self.pauses_include_replies = False
        self.has_estimates = False
        self._max_pause_s = max_pause_s
        self._shared_owners: _Owners = {}

    def add(self, session: ParsedSession) -> None:
        steps, line = self.recording.steps, session.line
        self.recording.total += 1
        if not session.steps:
            self.skips.add("no requests", line)
            return
        if len(session.steps) > MAX_TURNS:
            self.skips.add(f"later requests only, past the limit of {MAX_TURNS:,} in a session", line)
        kept = session.steps[:MAX_TURNS]
        if len(steps) + len(kept) > MAX_STEPS:
            raise BadInput(f"line {line}: the file has more than {MAX_STEPS:,} requests; use a part of it")
        if len(self._shared_owners) > _MAX_SHARED_BLOCKS:
            raise BadInput(f"line {line}: the file has more than {_MAX_SHARED_BLOCKS:,} blocks; use a part of it")
        first, owners = len(steps), self._shared_owners if session.shares_blocks else {}
        for place, step in enumerate(kept):
            if max(step.prompt_tokens, step.output_tokens) > MAX_TOKENS:
                self.skips.add(f"from its first request of more than {MAX_TOKENS:,} tokens", line)
                break
            self.shortened_pauses += step.pause_s > self._max_pause_s
            step.pause_s = round(min(step.pause_s, self._max_pause_s), 6)
            steps.append(step)
            ends = (
                session.block_ends[place] if session.block_ends else count(session.block_tokens, session.block_tokens)
            )
            _link_prefix(steps, session.blocks[place], ends, session.block_tokens, owners)
            _mark_common(steps, first)
        if len(steps) > first:
            self.recording.sessions.append(RecordedSession(first, len(steps) - first, line, session.max_parallel))
        self.pauses_include_replies |= session.pauses_include_replies
        self.has_estimates |= session.has_estimates

    def notes(self) -> Iterator[str]:
        if self.shortened_pauses:
            yield f"{self.shortened_pauses:,} of the pauses were cut to {self._max_pause_s:g} s (sessions.maxPause)."
        if self.has_estimates:
            yield f"Where the file has text and no count of tokens, {BYTES_PER_TOKEN} bytes are taken as a token."
        if self.pauses_include_replies:
            yield (
                "Some requests have no api_time, think_time or delay. The pause before each is the time between two"
                " requests' starts, and so includes the recorded reply."
            )


def read_sessions(location: str, max_pause_s: float) -> Recording:
    builder = _RecordingBuilder(max_pause_s)
    recording = builder.recording
    with open_file(location) as file:
        recording.format, sessions = _parse(file)
        for session in sessions:
            builder.add(session)
        recording.skipped = builder.skips.summary()
        if not recording.sessions:
            raise BadInput("no session can be sent: " + "; ".join(map(str, recording.skipped)))
    recording.notes = list(builder.notes())
    sizes = [session.step_count for session in recording.sessions]
    recording.digest = hashlib.sha256(msgspec.msgpack.encode([recording.steps, sizes])).hexdigest()
    return recording
