from itertools import chain

import pytest

from latbench import engines
from latbench.server_metrics.selection import selected
from latbench.server_metrics.series import signals
from latbench.spec.target import Target


@pytest.mark.parametrize("engine", engines.ENGINES, ids=lambda engine: engine.name)
def test_all_that_a_row_lists_is_recognised(engine):
    assert all(engines.engine_owning(owner) is engine for owner in engine.owned_by)
    for signal, names in engine.metrics.names.items():
        assert all(signals([(name, 3)])[signal] == 3 for name in names)


def test_no_metric_name_belongs_to_two_engines():
    names = [name for engine in engines.ENGINES for name in set(chain(*engine.metrics.names.values()))]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("owned_by", ["openai", None, "", ["vllm"], {}])
def test_any_other_owner_identifies_no_engine(owned_by):
    assert engines.engine_owning(owned_by) is None


@pytest.mark.parametrize(
    ("server", "image", "flag"),
    [
        ("SGLang", "mirror.example/vllm-team/server:1", "--max-running-requests"),
        ("TensorRT-LLM", None, "--max_batch_size"),
        (None, "ghcr.io/huggingface/text-generation-inference:3", "--max-batch-size"),
        (None, None, "vLLM's --max-num-seqs"),
    ],
)
def test_advice_names_the_flags_of_the_engine_that_the_server_or_else_its_image_names(server, image, flag):
    assert engines.engine_of(server, image).flags.batch_size == flag


def test_what_sglangs_schedulers_repeat_counts_once_and_its_data_parallel_groups_add_up():
    ranks = [{"dp_rank": dp, "tp_rank": tp, "pp_rank": pp} for dp in "01" for tp in "01" for pp in "01"]
    scrape = [("sglang:num_retracted_requests_total", rank, 3) for rank in ranks]
    for priority, running in [("", 5), ("0", 4), ("7", 1)]:
        scrape += [("sglang:num_running_reqs", rank | {"priority": priority}, running) for rank in ranks]
    for stage, seconds in [("prefill_forward", 2), ("request_process", 9)]:
        scrape += [("sglang:per_stage_req_latency_seconds_sum", rank | {"stage": stage}, seconds) for rank in ranks]
    assert signals(selected(scrape)) == {"preemptions": 6, "running": 10, "prefill_sum": 4}


def test_every_engine_that_can_be_started_has_a_target_field():
    for name, launch in engines.LAUNCHES.items():
        assert Target.model_validate({"name": "t", name: {"model": "m"}}).managed.launch is launch
