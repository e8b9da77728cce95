"""What the replies say about how far a stage's numbers mean what the manifest asked for."""

from collections.abc import Iterator

from latbench.analysis.percentiles import Sample
from latbench.analysis.records import Records
from latbench.result.stage import Problem, StageResult

_AT_ONCE_MS = 0.1


def is_buffered(records: Records, gaps_ms: Sample) -> bool:
    """No server makes most of its tokens within a tenth of a millisecond of the one before."""
    streams = records[(records["ttft_ms"] > 0) & (records["output_tokens"] >= 8)]
    in_one_piece = (streams["e2e_ms"] == streams["ttft_ms"]).sum()
    return (
        bool(len(streams))
        and max(in_one_piece / len(streams), gaps_ms.within(_AT_ONCE_MS) / (gaps_ms.count or 1)) > 0.6
    )


def _length_problem(records: Records, part: str, cure: str) -> Iterator[Problem]:
    known = records[(records[f"planned_{part}_tokens"] > 0) & (records[f"{part}_tokens"] > 0)]
    if len(known):
        asked, counted = known[f"planned_{part}_tokens"].mean(), known[f"{part}_tokens"].mean()
        if (miss := abs(counted / asked - 1)) > 0.01:
            yield Problem(
                kind=f"{part.title()}Length",
                effect="NotComparable" if miss > 0.05 else "Note",
                message=f"the {part} had {counted:.1f} tokens on average, not the {asked:.1f} asked for; {cure}",
            )


def caveats(stage: StageResult, records: Records, buffered: bool) -> Iterator[Problem]:
    def note(kind: str, message: str) -> Problem:
        return Problem(kind=kind, effect="Note", message=message)

    ok = records[records["ok"]]
    if buffered:
        message = (
            "tokens arrived in bunches, so something buffers the stream: TTFT includes its delay, and TPOT and ITL"
            " are left out. Turn off the proxy's response buffering"
        )
        yield Problem(kind="StreamBuffered", effect="NotComparable", message=message)
    yield from _length_problem(ok, "prompt", "a prompt cannot be shorter than the chat template and any tools")
    counted = ok[ok["counted"]]
    yield from _length_problem(counted, "output", "the server does not honour ignore_eos, or its context is full")
    if len(counted) < len(ok):
        message = "replies had no usage block, so each event counts as one token and prompt lengths are unverified"
        yield Problem(kind="NoUsage", effect="NotComparable", message=message)
    if inline := int(ok["inline_thinking"].sum()):
        yield note(
            "ThinkingAsText",
            f"{inline} replies began with <think> as plain text; TTFO counts from the end of it. Start the server with"
            " a reasoning parser, or set extraBody: {chat_template_kwargs: {enable_thinking: false}}",
        )
    if unanswered := int((ok["reasoned"] & (ok["ttft_ms"] > 0) & ~(ok["ttfo_ms"] > 0)).sum()):
        yield note(
            "NoAnswer", f"{unanswered} of {len(ok)} replies were all thinking and have no TTFO; raise outputTokens"
        )
    if stage.client.timestamps == "Process":
        yield note(
            "ProcessClock", "the kernel gave no packet timestamps, so times include the worker's delay in reading"
        )
