"""Finds out whether the server stopped working on the requests whose clients gave up."""

import numpy as np

from latbench.analysis.records import Records
from latbench.reasons import ProblemKind
from latbench.result.stage import GiveUps, Problem

_MIN_UNREAD_TOKENS = 8
"""A server makes a few more tokens before it notices, so a reply that was nearly complete shows nothing."""
_MIN_SPARED_SHARE = 0.5
_MIN_SPARED_SHARE_WITHOUT_STREAM = 0.05
"""Such a client reads no token, so those made before it left are among the unread ones."""


def _why_unknown(records: Records, gave_up: Records, unread_tokens: int, generated_tokens: int | None) -> str | None:
    others = records[~records["gave_up"]]
    if generated_tokens is None:
        return "the server's metrics do not count its tokens, or it also served other clients"
    if not gave_up["forced_length"].all():
        return "the replies' lengths are not enforced with ignore_eos, so it is not known how many tokens were left"
    if not (others["ok"] & others["counted"]).all():
        return "other requests failed or had no usage, so it is not known how many tokens they took"
    if unread_tokens < _MIN_UNREAD_TOKENS * len(gave_up):
        return "the replies were nearly complete; lower giveUp.after"
    return None


def give_ups(records: Records, generated_tokens: int | None, streamed: bool) -> GiveUps | None:
    """`records` are all requests between two idle moments, and `generated_tokens` is the server's count for them."""
    gave_up = records[records["gave_up"]]
    if not len(gave_up):
        return None
    unread_tokens = int((gave_up["planned_output_tokens"] - gave_up["output_tokens"]).clip(min=0).sum(dtype=np.int64))
    unknown = _why_unknown(records, gave_up, unread_tokens, generated_tokens)
    found = GiveUps(requests=len(gave_up), unread_tokens=unread_tokens, unknown=unknown)
    if generated_tokens is not None and not unknown:
        found.wasted_tokens = max(0, generated_tokens - int(records["output_tokens"].sum(dtype=np.int64)))
        min_spared_share = _MIN_SPARED_SHARE if streamed else _MIN_SPARED_SHARE_WITHOUT_STREAM
        found.freed = unread_tokens - found.wasted_tokens >= min_spared_share * unread_tokens
    return found


def not_freed_problem(found: GiveUps | None) -> Problem | None:
    if not found or found.freed is not False:
        return None
    message = (
        f"the server made {found.wasted_tokens:,} of the {found.unread_tokens:,} tokens that {found.requests:,} clients"
        " did not wait for; have each proxy in front of it close its upstream connection when a client leaves"
    )
    return Problem.of(ProblemKind.NOT_FREED, message)
