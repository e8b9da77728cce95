"""Asks the server of a tuner's trial for its greedy replies to fixed prompts, before any load."""

from gevent.pool import Pool
from msgspec import structs

from latbench.datasets.rows import Row
from latbench.driver import Replies
from latbench.plan.planner import Planner
from latbench.plan.requests import Request
from latbench.runner.preflight import Preflight
from latbench.tuning.agreement import BATCH_SIZES, REPLY_TOKENS, prompts_to_compare, reply_digest

# None takes a field out of the request.
_GREEDY = {"temperature": 0, "ignore_eos": None, "min_tokens": None}


def greedy_replies(preflight: Preflight, planner: Planner) -> Replies:
    """A prompt is left out if either of its requests fails."""
    template = planner.templates(None)[0]
    template = structs.replace(template, body=template.body | _GREEDY)
    rows = prompts_to_compare(planner.input_data.rows)

    def ask(row: Row) -> str | None:
        reply = preflight.send(Request(template, row.messages, REPLY_TOKENS, row=row), keep_parts=True)
        if reply.error or not reply.parts:
            return None
        texts = (
            part.reasoning_text() + part.answer_text() + "".join(call.text for call in part.calls())
            for part in reply.parts
        )
        return reply_digest(row, "".join(texts))

    firsts, seconds = (Pool(size).map(ask, rows) for size in BATCH_SIZES)
    answered = zip(rows, firsts, seconds, strict=True)
    return {row.line: (first, second) for row, first, second in answered if first and second}
