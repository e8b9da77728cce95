import pytest

from latbench.kube.api import ApiError
from latbench.manifest.reader import parse_spec
from latbench.spec.benchmark import KIND
from latbench_operator.generate.__main__ import generated
from latbench_operator.generate.crds import definitions
from support.control_plane import ROOT

TARGETS = [{"name": "a", "url": "http://llm"}]


def stages(*stages):
    return {"targets": TARGETS, "load": {"stages": list(stages)}}


def test_generated_files_match_the_models():
    stale = [path for path, content in generated().items() if (ROOT / path).read_text() != content]
    assert not stale, "run `make generate`"


def test_kubectl_explain_has_words_for_every_field_of_the_spec():
    def undescribed(node, path):
        for name, field in node.get("items", node).get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undescribed(field, f"{path}.{name}")

    for crd in definitions():
        assert (
            list(undescribed(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"], "")) == []
        )


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"targets": TARGETS, "worklaod": {}}, 'unknown field "spec.worklaod"'),
        (stages({"rate": 1, "duration": "30"}), "write a duration with its unit"),
        (stages({"rate": 1, "duration": "25h"}), "of at most 24h"),
        (stages({"rate": 1, "duration": "0s"}), "duration must be longer than 0s"),
        (stages({"rate": 1, "concurrency": 2}), "set exactly one of: rate, concurrency"),
        (stages({"rate": 0}), "rate must be above 0"),
        (stages({"concurrency": 1, "rampTo": 3}), "rampTo goes only with rate"),
        (stages(*[{"rate": 1}] * 41), "at most 40 items"),
        ({"targets": [{"name": "a"}]}, "set exactly one of: service, deployment, url, vllm"),
        ({"targets": TARGETS * 2}, "give each of targets its own name"),
        ({"targets": [{"name": "a", "vllm": {}}]}, "set exactly one of: model, fromDeployment"),
        ({"targets": TARGETS, "objectives": [{"metric": "ttfb", "max": "1s"}]}, 'supported values: "ttft"'),
    ],
)
def test_the_api_server_says_what_to_write(plane, spec, words):
    body = {"apiVersion": "latbench.dev/v1alpha1", "kind": KIND, "metadata": {"name": "bad"}, "spec": spec}
    path = "/apis/latbench.dev/v1alpha1/namespaces/default/latencybenchmarks"
    with pytest.raises(ApiError) as refusal:
        plane.api.call("POST", path, body, {"fieldValidation": "Strict", "dryRun": "All"})
    assert words in str(refusal.value)


def test_only_cancel_prices_and_a_rising_run_can_change(bare):
    workload = {"promptTokens": {"distribution": "Uniform", "max": 9}, "extraBody": {"top_k": 1, "ignore_eos": None}}
    made = bare.benchmark("fixed", targets=TARGETS, workload=workload, podTemplate={"spec": {"priority": 1}})
    assert made["status"] == {"observedGeneration": -1}
    assert parse_spec(made["spec"]).workload.extra_body == workload["extraBody"]
    bare.patch(KIND, "fixed", spec={"cancel": True, "run": 2})
    priced = [TARGETS[0] | {"price": {"perGpuHour": 2.5}}]
    bare.patch(KIND, "fixed", spec={"targets": priced, "demand": {"rate": 3}, "currency": "EUR"})
    bare.patch(KIND, "fixed", spec={"targets": TARGETS, "demand": None, "currency": None})
    for change in (
        {"targets": [priced[0] | {"url": "http://other"}]},
        {"targets": [priced[0] | {"name": "b"}]},
        {"targets": [priced[0] | {"extraBody": {"top_k": 2}}]},
        {"targets": [*priced, priced[0] | {"name": "b"}]},
        {"maxErrorRate": 0.5},
        {"workload": None},
        {"workload": {"promptTokens": 5}},
        {"workload": {"promptTokens": {"max": 10}}},
        {"workload": {"extraBody": {"top_k": 2}}},
        {"podTemplate": {"spec": {"priority": 2}}},
    ):
        with pytest.raises(ApiError, match="only cancel, run, rerun, prices, demand and currency can change"):
            bare.patch(KIND, "fixed", spec=change)
    with pytest.raises(ApiError, match="run can only rise"):
        bare.patch(KIND, "fixed", spec={"run": 1})


def test_a_name_too_long_for_a_label_is_refused(bare):
    with pytest.raises(ApiError, match="at most 63 characters"):
        bare.benchmark("n" * 64, targets=TARGETS)
