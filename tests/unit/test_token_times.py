"""A stage group can keep the time of every token, for a search to fit its model to."""

import numpy as np
import pytest

from latbench.analysis import record_store
from latbench.simulator.batching import Hardware
from support.virtual_stage_group import VirtualStageGroup

STEP_MS = 100


def store_after_a_stage(keep_token_times):
    stages = [{"rate": 20, "requests": 30}]
    spec = {"workload": {"promptTokens": 16, "outputTokens": 10}, "load": {"stages": stages, "warmup": "0s"}}
    run = VirtualStageGroup(spec, Hardware(step_ms=STEP_MS, sequence_ms=0, prefill_token_ms=0))
    run.stage_group.keep_token_times = keep_token_times
    run.run()
    return run.record_store


def test_tokens_of_one_step_have_the_same_time_in_every_request():
    store = store_after_a_stage(keep_token_times=True)
    arrivals_ms = np.repeat(store.records["start_s"] * 1e3, store.records["events"]) + store.token_times_ms()
    steps = (arrivals_ms - arrivals_ms.min()) / STEP_MS
    assert len(steps) == 300
    assert steps == pytest.approx(steps.round(), abs=1e-4)


def test_token_times_are_kept_only_when_asked_for():
    assert store_after_a_stage(keep_token_times=False).token_times_ms() is None


def test_too_many_token_times_are_all_dropped(monkeypatch):
    monkeypatch.setattr(record_store, "MAX_TOKEN_TIMES", 299)
    assert store_after_a_stage(keep_token_times=True).token_times_ms() is None
