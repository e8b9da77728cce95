import json

import pytest

from latbench.errors import BadInput
from latbench.manifest import hints
from latbench.manifest.reader import parse_spec, read_manifest
from latbench.protocol.keys import read_key
from latbench.spec.benchmark import BenchmarkSpec

TARGET = {"name": "a", "url": "http://localhost"}


def refusal(**spec):
    with pytest.raises(BadInput) as refused:
        parse_spec({"targets": [TARGET], **spec})
    return str(refused.value)


def stage(**fields):
    return {"load": {"stages": [{"rate": 1, **fields}]}}


def objective(**fields):
    return {"objectives": [{"metric": "ttft", "max": "1s", **fields}]}


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"workload": {"inputTokens": 5}}, "did you mean promptTokens?"),
        ({"workload": {"--random-input-len": 5}}, "did you mean promptTokens?"),
        ({"workload": {"maxTokens": 5}}, "did you mean outputTokens?"),
        ({"workload": {"prompt_tokens_stdev": 5}}, "did you mean workload.promptTokens.stddev?"),
        ({"workload": {"temperature": 0}}, "did you mean extraBody? Its fields are added to each request"),
        ({"workload": {"tokenizer": "gpt2"}}, "remove it, as the server counts the tokens"),
        (stage(qps=5), "did you mean rate?"),
        (stage(num_prompts=5), "did you mean requests?"),
        (stage(ramp_to=5), "did you mean rampTo?"),
        (stage(warmup="5s"), "did you mean load.warmup?"),
        (stage(isl=5), "did you mean workload.promptTokens or load.stages[].workload.promptTokens?"),
        ({"load": {"concurrency": 5}}, "did you mean load.stages[].concurrency?"),
        ({"max_seconds": 5}, "did you mean load.stages[].duration?"),
        ({"stages": []}, "did you mean load.stages?"),
        ({"model": "m"}, "did you mean targets[].model?"),
        ({"targets": [TARGET | {"base_url": "x"}]}, "did you mean url?"),
        (objective(threshold="1s"), "did you mean max?"),
        (objective(metric="e2el"), "did you mean e2e?"),
        (objective(metric="time_to_first_token"), "did you mean ttft?"),
        (objective(percentile="p99.9"), 'found "p99.9"; write the number alone, such as 99.9'),
        (objective(percentile="95"), "write a number, without quotes"),
        (objective(percentile=0.95), "such as 95 for p95, and not as a fraction such as 0.95"),
        (objective(percentile=1), "such as 95 for p95, and not as a fraction such as 0.95"),
        (stage(rate="inf"), "set concurrency in place of rate"),
        (stage(rate="5/s"), "write a number alone, with no unit"),
        ({"maxErrorRate": "1%"}, "write a fraction, such as 0.05 for 5%"),
    ],
)
def test_a_mistake_is_answered_with_what_to_write(spec, advice):
    assert refusal(**spec).endswith(advice)


def test_a_field_outside_the_spec_is_pointed_into_it(tmp_path):
    document = {"apiVersion": "latbench.dev/v1alpha1", "kind": "LatencyBenchmark", "metadata": {"name": "a"}}
    (tmp_path / "a.json").write_text(json.dumps(document | {"spec": {"targets": [TARGET]}, "load": {}}))
    with pytest.raises(BadInput, match=r"load: unknown field; did you mean spec\.load\?"):
        read_manifest(tmp_path / "a.json")


def test_every_other_name_leads_to_a_field_that_exists():
    for field, names in hints._OTHER_NAMES.items():
        name = max(names.split(), key=len)
        assert field.rpartition(".")[2] in hints.advice_for_unknown_field(BenchmarkSpec, ("gate",), name), name


@pytest.mark.parametrize(
    "target",
    [
        TARGET | {"headers": [{"name": "X-Pin", "value": 7654321}]},
        TARGET | {"headers": [{"Authorization: Bearer 7654321": "x"}]},
        TARGET | {"extraBody": "api_key=7654321"},
        {"name": "a", "vllm": {"model": "m", "args": "--api-key 7654321"}},
        {"name": "a", "vllm": {"model": "m", "huggingFaceToken": "7654321"}},
    ],
)
def test_a_refusal_does_not_repeat_a_secret(target):
    assert "7654321" not in refusal(targets=[target])


def test_a_key_in_place_of_its_variable_is_not_repeated():
    with pytest.raises(BadInput, match="looks like a key") as refused:
        read_key("hf_canary0123456789abcdefgh")
    assert "canary" not in str(refused.value)
