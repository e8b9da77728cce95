"""Embeddings and Rerank: their specs, requests, replies, figures and costs."""

import json
import math
from base64 import b64encode

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from latbench.datasets.rows import Row
from latbench.errors import BadInput
from latbench.plan.commands import Calibration, WorkerConfig
from latbench.plan.input_data import InputData
from latbench.plan.planner import Planner
from latbench.plan.requests import first_request
from latbench.protocol import pooling_reply
from latbench.protocol.apis import APIS, EMBEDDINGS, RERANK
from latbench.protocol.pooling_reply import PoolingReply
from latbench.regression.findings import is_gated
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate


def spec_of(workload, stage=(), **spec):
    targets, stages = [{"name": "t", "url": "http://127.0.0.1"}], [{"rate": 1, **dict(stage)}]
    return BenchmarkSpec.model_validate({"targets": targets, "workload": workload, "load": {"stages": stages}, **spec})


def bodies(workload, count=1, rows=(), context_tokens=None):
    spec = spec_of(workload)
    calibration = Calibration(limit_field=APIS[spec.workload.api].limit_fields[0], overhead_tokens=2)
    planner = Planner(spec, InputData(list(rows)), "m", {}, lambda *_: calibration, lambda _: context_tokens)
    group, config = planner.stage_group(planner.stages(), 0), WorkerConfig(0, 1, list(rows), verbatim=True)
    requests = [first_request(group, group.periods[1], index, config) for index in range(count)]
    return [json.loads(request.body(APIS[spec.workload.api])) for request in requests]


def http(body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def replied(api, body, inputs=2, **fields):
    reply = PoolingReply(api, inputs, fields)
    reply.feed(http(body), 7)
    assert reply.done
    return reply


def vectors(*embeddings):
    return {"data": [{"index": index, "embedding": each} for index, each in enumerate(embeddings)]}


def packed(*values):
    return b64encode(np.array(values, "<f4").tobytes()).decode()


def test_an_embeddings_request_has_only_the_model_and_inputs_that_all_differ():
    sent = bodies({"api": "Embeddings", "batchSize": 8, "promptTokens": 40}, count=300)
    assert sent[0].keys() == {"model", "input"}
    texts = [text for body in sent for text in body["input"]]
    assert len({tuple(text.split()[:6]) for text in texts}) == 2400
    assert {len(text.split()) for text in texts} == {38}


def test_the_query_is_part_of_each_documents_length():
    [body] = bodies({"api": "Rerank", "batchSize": 3, "promptTokens": 40, "queryTokens": 10})
    assert body.keys() == {"model", "query", "documents"}
    assert [len(text.split()) for text in (body["query"], *body["documents"])] == [10, 28, 28, 28]


def test_batch_sizes_and_lengths_are_drawn_alike_in_every_run():
    uniform = {"distribution": "Uniform", "min": 10, "max": 14}
    workload = {"api": "Embeddings", "batchSize": uniform, "promptTokens": uniform}
    first, second = ([[len(text.split()) for text in body["input"]] for body in bodies(workload, 60)] for _ in "12")
    assert first == second
    assert {len(lengths) for lengths in first} == {10, 11, 12, 13, 14}


def test_each_input_of_a_dataset_is_a_row():
    rows = [Row([{"role": "user", "content": text}]) for text in "abc"]
    sent = bodies({"api": "Embeddings", "batchSize": 4, "dataset": {"path": "x"}}, count=10, rows=rows)
    assert {text for body in sent for text in body["input"]} == set("abc")


def test_an_input_may_fill_the_context_and_no_more():
    assert bodies({"api": "Embeddings", "promptTokens": 512}, context_tokens=512)
    with pytest.raises(BadInput, match="an input can reach 513 tokens"):
        bodies({"api": "Embeddings", "promptTokens": 513}, context_tokens=512)


@pytest.mark.parametrize(
    ("workload", "others", "message"),
    [
        ({"batchSize": 4}, {}, "batchSize goes only with api: Embeddings or Rerank"),
        ({}, {"stage": {"sweep": {"batchSize": [2]}}}, "stage batch-size-2: batchSize goes only"),
        ({"api": "Embeddings", "queryTokens": 4}, {}, "queryTokens goes only with api: Rerank"),
        ({"api": "Rerank", "mix": [{"name": "a", "outputTokens": 4}]}, {}, r"mix\[a\].*remove outputTokens"),
        ({"api": "Embeddings", "images": {}}, {}, "remove images"),
        ({"api": "Completions", "images": {}}, {}, "takes no images"),
        ({"api": "Embeddings", "extraBody": {"input": "x"}}, {}, "remove input"),
        ({"api": "Embeddings"}, {"objectives": [{"metric": "ttft", "max": "1s"}]}, "use metric: e2e"),
        ({"api": "Embeddings", "batchSize": {"distribution": "Uniform", "max": 5000}}, {}, "the limit is 2,048"),
    ],
)
def test_a_field_that_the_api_cannot_send_is_refused(workload, others, message):
    with pytest.raises(ValidationError, match=message):
        spec_of(workload, **others)


SCORES = [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0}]


@pytest.mark.parametrize(
    ("api", "body", "tokens"),
    [
        pytest.param(EMBEDDINGS, vectors([1e-9, -2], [0, 1]) | {"usage": {"prompt_tokens": 9}}, 9, id="OpenAI"),
        pytest.param(EMBEDDINGS, vectors(packed(0, 1), packed(1, 0)) | {"usage": {"total_tokens": 9}}, 9, id="base64"),
        pytest.param(EMBEDDINGS, {"data": [{"embedding": [1]}] * 2}, None, id="no index or usage"),
        pytest.param(RERANK, {"results": SCORES, "usage": {"total_tokens": 9}}, 9, id="Jina"),
        pytest.param(RERANK, {"data": SCORES, "usage": {"total_tokens": 9}}, 9, id="Voyage"),
        pytest.param(RERANK, {"results": SCORES, "meta": {"billed_units": {"search_units": 1}}}, None, id="Cohere"),
        pytest.param(RERANK, {"results": SCORES, "meta": {"tokens": {"input_tokens": 9.0}}}, 9, id="Cohere, tokens"),
        pytest.param(RERANK, [{"index": 1, "score": 1}, {"index": 0, "score": 0}], None, id="TEI"),
        pytest.param(
            RERANK, [{"index": n, "score": 1, "meta_info": {"prompt_tokens": 4}} for n in (0, 1)], 8, id="SGL"
        ),
    ],
)
def test_each_servers_reply_has_one_time_and_no_output_token(api, body, tokens):
    reply = replied(api, body)
    assert (reply.error, list(reply.times), reply.count().billed) == (None, [7], 0)
    assert (reply.usage and reply.usage.prompt_tokens) == tokens


@pytest.mark.parametrize(
    ("api", "body", "message"),
    [
        (EMBEDDINGS, vectors([1]), "has 1 vectors, and 2 were asked for"),
        (EMBEDDINGS, vectors([1], [1, 2]), "differ in size"),
        (EMBEDDINGS, vectors([1], [None]), "not a flat list"),
        (EMBEDDINGS, vectors([[1]], [[1]]), "not a flat list"),
        (EMBEDDINGS, vectors([1], []), "empty or all zeros"),
        (EMBEDDINGS, vectors([1, 1], [0.0, -0.0]), "empty or all zeros"),
        (EMBEDDINGS, vectors(packed(1), packed(-0.0)), "empty or all zeros"),
        (EMBEDDINGS, vectors(packed(1), packed(math.nan)), "NaN"),
        (EMBEDDINGS, vectors(packed(1), "a!"), "base64"),
        (EMBEDDINGS, {"data": [{"index": 0, "embedding": [1]}] * 2}, "not those of different inputs"),
        (EMBEDDINGS, {"error": {"message": "overloaded"}}, "overloaded"),
        (EMBEDDINGS, b"<html>Log in", "Log in"),
        (EMBEDDINGS, b"", "no body"),
        (RERANK, {"results": SCORES[:1]}, "has 1 scores"),
        (RERANK, [{"index": 0, "score": 1}, {"index": 2, "score": 1}], "not those of different inputs"),
        (RERANK, [{"index": 0, "score": 1}, {"index": 1, "score": None}], "no score"),
    ],
)
def test_a_reply_without_a_usable_output_for_each_input_fails(api, body, message):
    kind, text = replied(api, body).error
    assert kind == "BadReply" and message in text


def test_the_dimensions_and_the_top_n_that_were_asked_for_are_checked():
    assert not replied(EMBEDDINGS, vectors([1, 2], packed(1, 2)), dimensions=2).error
    assert "2 dimensions, not the 3" in replied(EMBEDDINGS, vectors([1, 2], [1, 2]), dimensions=3).error[1]
    assert not replied(RERANK, {"results": SCORES}, inputs=5, top_n=2).error
    assert replied(RERANK, {"results": SCORES}, inputs=5, top_n=3).error


def test_a_reply_that_breaks_off_is_a_disconnect():
    reply = PoolingReply(EMBEDDINGS, 1, {})
    reply.feed(http(vectors([1, 2]))[:-5], 7)
    reply.closed()
    assert reply.error_kind == "Disconnected"


@pytest.mark.parametrize(("rest_arrived_ns", "uncertainty_ns"), [(300, 0), (1100, 900)])
def test_a_late_read_is_uncertain_only_if_the_rest_came_after_it(monkeypatch, rest_arrived_ns, uncertainty_ns):
    monkeypatch.setattr(pooling_reply, "time_ns", lambda: 1000)
    data, reply = http(vectors([0.125] * 12_000)), PoolingReply(EMBEDDINGS, 1, {})
    reply.feed(data[:65536], 100)
    reply.feed(data[65536:], rest_arrived_ns)
    assert (reply.error, reply.setup_uncertainty_ns) == (None, uncertainty_ns)


def test_a_server_may_also_have_waited_for_a_later_read_than_the_first(monkeypatch):
    data, reply = http(vectors([0.125] * 24_000)), PoolingReply(EMBEDDINGS, 1, {})
    for start, end, arrived_ns, read_ns in (0, 65536, 100, 150), (65536, 131072, 120, 1400), (131072, None, 1410, 1450):
        monkeypatch.setattr(pooling_reply, "time_ns", lambda read_ns=read_ns: read_ns)
        reply.feed(data[start:end], arrived_ns)
    assert (reply.error, reply.setup_uncertainty_ns) == (None, 1280)


_KEYS = st.sampled_from("data results index embedding score usage prompt_tokens meta tokens input_tokens".split())
_JSON = st.recursive(
    st.none() | st.integers(-2, 2) | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from([EMBEDDINGS, RERANK]), _JSON, _JSON)
def test_any_json_gives_a_time_or_an_error(api, body, vector):
    for reply in (replied(api, body, inputs=1), replied(api, vectors(vector), inputs=1)):
        assert bool(reply.error) != bool(reply.times)


def test_the_gates_throughput_covers_inputs_a_second():
    assert is_gated("inputRate", Gate(metrics=["throughput"]))
    assert not is_gated("inputRate", Gate(metrics=["e2e"]))
