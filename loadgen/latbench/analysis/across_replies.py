"""Corrects the records of replies that can only be understood beside the others."""

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import Ending, Records
from latbench.protocol.counting import MAX_CONTROL_TOKENS

CUT_SHORT = "CutShort"
_MIN_UNOPENED_SHARE = 0.1
"""A model that runs on past its end under ignore_eos writes a stray closing tag now and then."""


def correct_records(record_store: RecordStore) -> None:
    """Safe to call again after more records have come."""
    _fail_cut_replies(record_store)
    _drop_answers_that_were_thinking(record_store.records)


def _cut_short(records: Records) -> NDArray[np.bool_]:
    """Which replies stopped early though the other replies show that the server honours ignore_eos."""
    tokens, endings = records["output_tokens"], records["ending"]
    is_short = tokens < records["planned_output_tokens"] - MAX_CONTROL_TOKENS
    has_stopped = (endings == Ending.STOP_AFTER_SENTENCE) | (endings == Ending.STOP_IN_SENTENCE)
    early: NDArray[np.bool_] = records["forced_length"] & has_stopped & is_short
    if not early.any():
        return early
    reached_limit = records["forced_length"] & records["ok"] & ((endings == Ending.AT_LIMIT) | ~is_short)
    ran_further = reached_limit & (tokens > np.median(tokens[early]))
    # A model that ends by itself finishes its sentence, and a broken stream ends anywhere.
    mid_sentence = early & (endings == Ending.STOP_IN_SENTENCE)
    honours_ignore_eos = ran_further.sum() > early.sum() and mid_sentence.sum() >= early.sum() / 2
    return early if honours_ignore_eos else np.zeros(len(records), bool)


def _fail_cut_replies(record_store: RecordStore) -> None:
    records = record_store.records
    cut = _cut_short(records) & records["ok"]
    for period in np.unique(records["period"][cut]).tolist():
        own = records[cut & (records["period"] == period)]
        example = (
            f"the reply ended with finish_reason stop after {own['output_tokens'][0]} of"
            f" {own['planned_output_tokens'][0]} tokens, though the server honours ignore_eos. A gateway does that when"
            " its upstream fails, so see its log. If the model may end replies, set extraBody: {ignore_eos: false}"
        )
        earlier, example = record_store.errors[period].get(CUT_SHORT, (0, example))
        record_store.errors[period][CUT_SHORT] = earlier + len(own), example
        record_store.failed += len(own)
    for place in np.flatnonzero(cut).tolist() if record_store.labels else []:
        record_store.labels[place] = record_store.labels[place][0], CUT_SHORT
    records["ok"][cut] = False
    for name in ("ttft_ms", "ttfo_ms", "tpot_ms", "e2e_ms"):
        records[name][cut] = np.nan


def _drop_answers_that_were_thinking(records: Records) -> None:
    """Where the chat template opens the thinking tag, a reply that reaches its limit inside it has no answer."""
    for kind in np.unique(records["kind"][records["unopened_thinking"]]).tolist():
        own = records["ok"] & (records["kind"] == kind)
        if (own & records["unopened_thinking"]).sum() >= _MIN_UNOPENED_SHARE * own.sum():
            all_thinking = own & ~records["reasoned"] & (records["ending"] == Ending.AT_LIMIT)
            records["ttfo_ms"][all_thinking] = np.nan
            records["reasoned"][all_thinking] = records["inline_thinking"][all_thinking] = True
