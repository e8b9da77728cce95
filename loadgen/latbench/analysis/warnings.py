"""What the replies say about how far a stage's numbers mean what the manifest asked for."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.percentiles import Sample
from latbench.analysis.records import Records
from latbench.protocol.counting import AT_ONCE_NS, Mismatch
from latbench.result.stage import Problem, StageResult

_MIN_STREAMED_TOKENS = 8
_MAX_BUNCHED_SHARE = 0.6
_MAX_COMPARABLE_MISS = 0.05
_NO_TPOT = "have no TPOT, and count as slow in a TPOT objective"


def is_buffered(records: Records, gaps_ms: Sample) -> bool:
    """Whether most tokens came at once. Replies whose tokens the server itself kept back say nothing about that."""
    streamed_tokens = records["output_tokens"] - records["hidden_tokens"]
    kept_back = (records["mismatch"] == Mismatch.UNSEEN_TOKENS) | (records["mismatch"] == Mismatch.TOOL_CALL_HELD_BACK)
    streams = records[(records["ttft_ms"] > 0) & (streamed_tokens >= _MIN_STREAMED_TOKENS) & ~kept_back]
    if not len(streams):
        return False
    in_one_piece = (streams["e2e_ms"] == streams["ttft_ms"]).sum() / len(streams)
    at_once = gaps_ms.within(AT_ONCE_NS / 1e6) / (gaps_ms.count or 1)
    return bool(max(in_one_piece, at_once) > _MAX_BUNCHED_SHARE)


def _note(kind: str, message: str) -> Problem:
    return Problem(kind=kind, effect="Note", message=message)


def _length_problem(part: str, planned: NDArray[Any], counted: NDArray[Any], cure: str) -> Iterator[Problem]:
    known = (planned > 0) & (counted > 0)
    if known.any():
        asked, found = planned[known].mean(), counted[known].mean()
        if (miss := abs(found / asked - 1)) > 0.01:
            yield Problem(
                kind=f"{part.title()}Length",
                effect="NotComparable" if miss > _MAX_COMPARABLE_MISS else "Note",
                message=f"the {part} had {found:.1f} tokens on average, not the {asked:.1f} asked for; {cure}",
            )


def _length_problems(ok: Records) -> Iterator[Problem]:
    cure = "a prompt cannot be shorter than the chat template and any tools"
    yield from _length_problem("prompt", ok["planned_prompt_tokens"], ok["prompt_tokens"], cure)
    counted = ok[ok["counted"]]
    planned, billed = counted["planned_output_tokens"], counted["output_tokens"]
    # Some providers do not hold hidden reasoning to the limit.
    over_limit = (billed - planned).clip(0, counted["hidden_tokens"])
    cure = "the server does not honour ignore_eos, or its context is full"
    yield from _length_problem("output", planned, billed - over_limit, cure)
    if len(counted) < len(ok):
        message = "replies had no usage block, so each event counts as one token and prompt lengths are unverified"
        yield Problem(kind="NoUsage", effect="NotComparable", message=message)


def _count_problems(ok: Records) -> Iterator[Problem]:
    """Where usage and the stream disagree."""

    def counts(replies: Records) -> str:
        return (
            f"{len(replies)} of {len(ok)} replies counted {replies['output_tokens'].mean():.1f} tokens in"
            f" {replies['events'].mean():.1f} events on average"
        )

    if len(hidden := ok[ok["hidden_tokens"] > 0]):
        yield _note(
            "HiddenTokens",
            f"{len(hidden)} of {len(ok)} replies were billed for {hidden['hidden_tokens'].mean():.1f} tokens on average"
            " that were never streamed, as with hidden or summarised reasoning. Cost and throughput count them, TPOT"
            " and ITL do not, and TTFT includes the time of those that came first",
        )
    if len(unseen := ok[ok["mismatch"] == Mismatch.UNSEEN_TOKENS]):
        yield _note(
            "UnseenTokens",
            f"{counts(unseen)}, and the server does not say when it made the rest, which may be hidden reasoning or"
            f" special tokens. They {_NO_TPOT}; set an objective on ITL or E2E instead",
        )
    if len(held := ok[ok["mismatch"] == Mismatch.TOOL_CALL_HELD_BACK]):
        yield _note(
            "ToolCallHeldBack",
            f"{counts(held)}, because the server holds a tool call back until it has parsed it. They {_NO_TPOT}; set an"
            " objective on E2E instead",
        )
    if len(uncounted := ok[ok["mismatch"] == Mismatch.UNCOUNTED_EVENTS]):
        yield Problem(
            kind="UsageTooLow",
            effect="NotComparable" if len(uncounted) > _MAX_COMPARABLE_MISS * len(ok) else "Note",
            message=f"{counts(uncounted)}, so usage is too low or something splits tokens. They {_NO_TPOT}; measure the"
            " server without its gateway, or set an objective on E2E instead",
        )
    if padded := int(ok["had_empty_events"].sum()):
        yield _note(
            "EmptyEvents",
            f"{padded} of {len(ok)} replies had events with no token, such as keep-alives; none was timed",
        )


def _one_piece_problems(ok: Records) -> Iterator[Problem]:
    lacks_tpot = (ok["ttft_ms"] > 0) & (ok["output_tokens"] > 1) & np.isnan(ok["tpot_ms"])
    if replies := int((lacks_tpot & (ok["mismatch"] == Mismatch.NONE)).sum()):
        yield _note("OnePiece", f"{replies} of {len(ok)} replies showed all their text at once. They {_NO_TPOT}")


def _thinking_problems(stage: StageResult, ok: Records) -> Iterator[Problem]:
    if inline := int(ok["inline_thinking"].sum()):
        yield _note(
            "ThinkingAsText",
            f"{inline} replies did their thinking as plain text; TTFO counts from </think>. Start the server with"
            " a reasoning parser, or set extraBody: {chat_template_kwargs: {enable_thinking: false}}",
        )
    all_thinking = int((ok["reasoned"] & (ok["ttft_ms"] > 0) & ~(ok["ttfo_ms"] > 0)).sum())
    all_hidden = sum(error.count for error in stage.errors if error.kind == "NoAnswer")
    if unanswered := all_thinking + all_hidden:
        replies = len(ok) + all_hidden
        yield _note(
            "NoAnswer", f"{unanswered} of {replies} replies were all thinking and have no TTFO; raise outputTokens"
        )


def caveats(stage: StageResult, records: Records, buffered: bool) -> Iterator[Problem]:
    ok = records[records["ok"]]
    if buffered:
        message = (
            "tokens arrived in bunches, so something buffers the stream: TTFT includes its delay, and TPOT and ITL"
            " are left out. Turn off the proxy's response buffering"
        )
        yield Problem(kind="StreamBuffered", effect="NotComparable", message=message)
    else:
        yield from _one_piece_problems(ok)
    yield from _length_problems(ok)
    yield from _count_problems(ok)
    yield from _thinking_problems(stage, ok)
    if stage.client.timestamps == "Process":
        yield _note(
            "ProcessClock", "the kernel gave no packet timestamps, so times include the worker's delay in reading"
        )
