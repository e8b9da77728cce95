"""Corrects the records of replies that can only be understood by comparing them with the other replies."""

import numpy as np
from numpy.typing import NDArray

from latbench.analysis.record_store import RecordStore
from latbench.analysis.records import Ending, Records
from latbench.latency import LATENCIES, PER_REQUEST_METRICS
from latbench.protocol.counting import MAX_CONTROL_TOKENS
from latbench.reasons import ErrorKind

_MIN_UNOPENED_SHARE = 0.1
"""A model that runs on past its end under ignore_eos writes a stray closing tag now and then."""


def correct_records(store: RecordStore) -> None:
    """Safe to call again after more records have come."""
    _fail_cut_replies(store)
    _drop_answers_that_were_thinking(store.records)


def _is_cut_short(records: Records) -> NDArray[np.bool_]:
    """Which replies stopped early, though the other replies show that the server honours ignore_eos."""
    tokens, endings = records["output_tokens"], records["ending"]
    is_short = tokens < records["planned_output_tokens"] - MAX_CONTROL_TOKENS
    has_stopped = (endings == Ending.STOP_AFTER_SENTENCE) | (endings == Ending.STOP_IN_SENTENCE)
    stopped_early: NDArray[np.bool_] = records["forced_length"] & has_stopped & is_short
    early_count = stopped_early.sum()
    if not early_count:
        return stopped_early
    reached_limit = records["forced_length"] & records["ok"] & ((endings == Ending.AT_LIMIT) | ~is_short)
    ran_further = reached_limit & (tokens > np.median(tokens[stopped_early]))
    # A model that ends by itself finishes its sentence, and a broken stream ends anywhere.
    mid_sentence = stopped_early & (endings == Ending.STOP_IN_SENTENCE)
    honours_ignore_eos = ran_further.sum() > early_count and mid_sentence.sum() >= early_count / 2
    return stopped_early if honours_ignore_eos else np.zeros(len(records), bool)


def _fail_cut_replies(store: RecordStore) -> None:
    records = store.records
    is_cut = _is_cut_short(records) & records["ok"]
    for period in np.unique(records["period"][is_cut]).tolist():
        cut = records[is_cut & (records["period"] == period)]
        example = (
            f"the reply ended with finish_reason stop after {cut['output_tokens'][0]} of"
            f" {cut['planned_output_tokens'][0]} tokens, though the server honours ignore_eos. A gateway does that when"
            " its upstream fails, so see its log. If the model may end replies, set extraBody: {ignore_eos: false}"
        )
        store.add_errors(period, ErrorKind.CUT_SHORT, len(cut), example)
    if store.labels:
        for index in np.flatnonzero(is_cut).tolist():
            reply_id, _ = store.labels[index]
            store.labels[index] = reply_id, ErrorKind.CUT_SHORT
    records["ok"][is_cut] = False
    for metric in PER_REQUEST_METRICS:
        records[LATENCIES[metric].column][is_cut] = np.nan


def _drop_answers_that_were_thinking(records: Records) -> None:
    """Where the chat template opens the thinking tag, a reply that reaches its limit inside it has no answer."""
    for class_index in np.unique(records["class_index"][records["unopened_thinking"]]).tolist():
        in_class = records["ok"] & (records["class_index"] == class_index)
        if (in_class & records["unopened_thinking"]).sum() < _MIN_UNOPENED_SHARE * in_class.sum():
            continue
        all_thinking = in_class & ~records["reasoned"] & (records["ending"] == Ending.AT_LIMIT)
        records["reasoned"][all_thinking] = True
        records["inline_thinking"][all_thinking] = True
        for latency in LATENCIES.values():
            if latency.needs_answer:
                records[latency.column][all_thinking] = np.nan
