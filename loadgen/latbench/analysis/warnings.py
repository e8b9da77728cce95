"""Finds what in the replies changes the meaning of a stage's figures: buffering, other lengths, unseen tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.figures import planned_prompt_tokens
from latbench.analysis.percentiles import Sample
from latbench.analysis.records import Records
from latbench.protocol.counting import AT_ONCE_NS, Mismatch
from latbench.reasons import Effect, ErrorKind, ProblemKind
from latbench.result.stage import Problem, StageResult

_MIN_STREAMED_TOKENS = 8
_MAX_BUNCHED_SHARE = 0.6
_MAX_SILENT_DEVIATION = 0.01
_MAX_COMPARABLE_DEVIATION = 0.05
_NO_TPOT = "They have no TPOT, and count as slow in a TPOT objective"


def is_buffered(records: Records, gaps_ms: Sample) -> bool:
    """Whether most tokens came at once. Replies whose tokens the server itself kept back say nothing about that."""
    streamed_tokens = records["output_tokens"] - records["hidden_tokens"]
    kept_back = (records["mismatch"] == Mismatch.UNSEEN_TOKENS) | (records["mismatch"] == Mismatch.TOOL_CALL_HELD_BACK)
    streams = records[(records["ttft_ms"] > 0) & (streamed_tokens >= _MIN_STREAMED_TOKENS) & ~kept_back]
    if not len(streams):
        return False
    one_piece_share = (streams["e2e_ms"] == streams["ttft_ms"]).sum() / len(streams)
    at_once_share = gaps_ms.within(AT_ONCE_NS / 1e6) / (gaps_ms.count or 1)
    return bool(max(one_piece_share, at_once_share) > _MAX_BUNCHED_SHARE)


def _effect_of(deviation: float) -> Effect:
    return "NotComparable" if deviation > _MAX_COMPARABLE_DEVIATION else "Note"


def _wrong_length(
    kind: ProblemKind, subject: str, planned: NDArray[Any], counted: NDArray[Any], cause: str
) -> Iterator[Problem]:
    is_known = (planned > 0) & (counted > 0)
    if not is_known.any():
        return
    asked, found = planned[is_known].mean(), counted[is_known].mean()
    deviation = abs(found / asked - 1)
    if deviation > _MAX_SILENT_DEVIATION:
        message = f"the {subject} had {found:.1f} tokens on average, not the {asked:.1f} asked for; {cause}"
        yield Problem.of(kind, message, _effect_of(deviation))


def _length_problems(successes: Records) -> Iterator[Problem]:
    planned, counted = planned_prompt_tokens(successes), successes["prompt_tokens"]
    cause = "a prompt cannot be shorter than the chat template and any tools"
    is_pooling = successes["inputs"].any()
    if is_pooling:
        cause = "the server may cut long inputs, or count a request's inputs in another way than one at a time"
    yield from _wrong_length(ProblemKind.PROMPT_LENGTH, "prompt", planned, counted, cause)

    with_usage = successes[successes["counted"]]
    planned, billed = with_usage["planned_output_tokens"], with_usage["output_tokens"]
    # Some providers do not hold hidden reasoning to the limit.
    over_limit = (billed - planned).clip(0, with_usage["hidden_tokens"])
    cause = "the server does not honour ignore_eos, or its context is full"
    yield from _wrong_length(ProblemKind.OUTPUT_LENGTH, "output", planned, billed - over_limit, cause)

    if len(with_usage) < len(successes):
        message = "replies had no usage block, so each event counts as one token and prompt lengths are unverified"
        if is_pooling:
            message = "replies counted no tokens, so input lengths are unverified and there are no figures by the token"
        yield Problem.of(ProblemKind.NO_USAGE, message)


def _count_problems(successes: Records) -> Iterator[Problem]:
    """Where usage and the stream disagree."""
    total = len(successes)

    def describe(replies: Records) -> str:
        return (
            f"{len(replies)} of {total} replies counted {replies['output_tokens'].mean():.1f} tokens in"
            f" {replies['events'].mean():.1f} events on average"
        )

    hidden = successes[successes["hidden_tokens"] > 0]
    if len(hidden):
        message = (
            f"{len(hidden)} of {total} replies were billed for {hidden['hidden_tokens'].mean():.1f} tokens on average"
            " that were never streamed, as with hidden or summarised reasoning. Cost and throughput count them, TPOT"
            " and ITL do not, and TTFT includes the time of those that came first"
        )
        yield Problem.of(ProblemKind.HIDDEN_TOKENS, message)
    unseen = successes[successes["mismatch"] == Mismatch.UNSEEN_TOKENS]
    if len(unseen):
        message = (
            f"{describe(unseen)}, and the server does not say when it made the rest, which may be hidden reasoning or"
            f" special tokens. {_NO_TPOT}; set an objective on ITL or E2E instead"
        )
        yield Problem.of(ProblemKind.UNSEEN_TOKENS, message)
    held_back = successes[successes["mismatch"] == Mismatch.TOOL_CALL_HELD_BACK]
    if len(held_back):
        message = (
            f"{describe(held_back)}, because the server holds a tool call back until it has parsed it. {_NO_TPOT}; set"
            " an objective on E2E instead"
        )
        yield Problem.of(ProblemKind.TOOL_CALL_HELD_BACK, message)
    undercounted = successes[successes["mismatch"] == Mismatch.UNCOUNTED_EVENTS]
    if len(undercounted):
        message = (
            f"{describe(undercounted)}, so usage is too low or something splits tokens. {_NO_TPOT}; measure the server"
            " without its gateway, or set an objective on E2E instead"
        )
        yield Problem.of(ProblemKind.USAGE_TOO_LOW, message, _effect_of(len(undercounted) / total))
    if padded := int(successes["had_empty_events"].sum()):
        message = f"{padded} of {total} replies had events with no token, such as keep-alives; none was timed"
        yield Problem.of(ProblemKind.EMPTY_EVENTS, message)


def one_piece_count(successes: Records) -> int:
    """How many streamed replies of several tokens showed all their text at once."""
    lacks_tpot = (successes["ttft_ms"] > 0) & (successes["output_tokens"] > 1) & np.isnan(successes["tpot_ms"])
    return int((lacks_tpot & (successes["mismatch"] == Mismatch.NONE)).sum())


def _one_piece_problems(successes: Records) -> Iterator[Problem]:
    if count := one_piece_count(successes):
        message = f"{count} of {len(successes)} replies showed all their text at once. {_NO_TPOT}"
        yield Problem.of(ProblemKind.ONE_PIECE, message)


def _thinking_problems(stage: StageResult, successes: Records) -> Iterator[Problem]:
    if inline := int(successes["inline_thinking"].sum()):
        message = (
            f"{inline} replies did their thinking as plain text; TTFO counts from </think>. Start the server with"
            " a reasoning parser, or set extraBody: {chat_template_kwargs: {enable_thinking: false}}"
        )
        yield Problem.of(ProblemKind.THINKING_AS_TEXT, message)
    is_streamed, has_answer = successes["ttft_ms"] > 0, successes["ttfo_ms"] > 0
    all_thinking = int((successes["reasoned"] & is_streamed & ~has_answer).sum())
    all_hidden = sum(error.count for error in stage.errors if error.kind == ErrorKind.NO_ANSWER)
    if unanswered := all_thinking + all_hidden:
        total = len(successes) + all_hidden
        message = f"{unanswered} of {total} replies were all thinking and have no TTFO; raise outputTokens"
        yield Problem.of(ProblemKind.NO_ANSWER, message)


def reply_problems(stage: StageResult, records: Records, buffered: bool) -> Iterator[Problem]:
    successes = records[records["ok"]]
    if buffered:
        message = (
            "tokens arrived in bunches, so something buffers the stream: TTFT includes its delay, and TPOT and ITL"
            " are left out. Turn off the proxy's response buffering"
        )
        if stage.client.merged_reads >= len(successes):
            message += ". The cause may also be a worker, which often read late: give the workers more CPU"
        yield Problem.of(ProblemKind.STREAM_BUFFERED, message)
    else:
        yield from _one_piece_problems(successes)
    yield from _length_problems(successes)
    yield from _count_problems(successes)
    yield from _thinking_problems(stage, successes)
    if stage.client.timestamps == "Process":
        message = "the kernel gave no packet timestamps, so times include the worker's delay in reading"
        yield Problem.of(ProblemKind.PROCESS_CLOCK, message)
