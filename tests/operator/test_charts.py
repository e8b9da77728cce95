import json
import time

import pytest
import yaml

from latbench.manifest.reader import parse_spec
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from latbench_operator.settings import Settings
from support.control_plane import ROOT, render, run
from support.scheduled import Scheduled
from support.stage_hand import Coordinator

COMPARE = ROOT / "charts/latbench-compare"
pytestmark = pytest.mark.usefixtures("plane")


def test_every_value_of_the_operator_chart_gives_objects_and_settings_that_are_accepted(plane):
    values = {
        "image": {"repository": "registry.example/latbench", "pullSecrets": ["pull"]},
        "limits": {"rate": 2000000, "concurrency": 1000000},
        "prometheus": {
            "url": "https://prometheus.example",
            "tenant": "a",
            "username": "b",
            "passwordSecret": {"name": "prometheus", "key": "password"},
            "caConfigMap": {"name": "trust", "key": "ca.crt"},
        },
        "networkPolicy": {
            "defaultDenyNamespaces": ["default"],
            "apiServerCidrs": ["192.0.2.1/32"],
            "targetSelector": {"matchLabels": {"app": "llm"}},
            "extraEgress": [{"ports": [{"port": 443}]}],
        },
    }
    manifests = render("latbench-operator", values, "full")
    plane.kubectl("create", "--dry-run=server", "-f", "-", text=yaml.safe_dump_all(manifests))
    [pod] = [body["spec"]["template"]["spec"] for body in manifests if body["kind"] == "Deployment"]
    settings = Settings.model_validate_json(pod["containers"][0]["env"][0]["value"])
    assert (settings.limits.concurrency, settings.image_pull_secrets) == (1000000, ["pull"])
    prometheus = settings.prometheus
    assert (prometheus.password_file, prometheus.bearer_token_file) == ("/etc/prometheus/password", None)


@pytest.mark.parametrize(
    ("chart", "values", "words"),
    [
        ("latbench-operator", {"prometheus": {"ulr": "x"}}, "ulr"),
        (
            "latbench-operator",
            {"networkPolicy": {"defaultDenyNamespaces": ["a"]}},
            "needs networkPolicy.apiServerCidrs",
        ),
        ("latbench-operator", {"limits": {"rate": "0.0"}}, "rate"),
        ("latbench-compare", {}, "set pools"),
        ("latbench-compare", {"pools": {"a": {"price": {"perGpuHour": "2,5"}}}}, "perGpuHour"),
        (
            "latbench-compare",
            {"pools": {"a": {}}, "demand": {"rate": 20}, "load": {"search": {"by": "Concurrency"}}},
            "demand.rate needs load.search.by=Rate",
        ),
        ("latbench-compare", {"pools": {"a": {"nodeSelecter": {}}}}, "nodeSelecter"),
        ("latbench-compare", {"pools": {"a": {}}, "workload": {"promptToken": 5}}, "promptToken"),
    ],
)
def test_wrong_values_are_named(chart, values, words):
    with pytest.raises(RuntimeError, match=words):
        render(chart, values)


def set_values(chart, settings, *flags):
    args = ("template", "latbench", ROOT / "charts" / chart, "--kube-version=1.34.3", f"--set={settings}", *flags)
    return list(filter(None, yaml.safe_load_all(run("helm", *args))))


def test_fractions_given_with_set_are_numbers_and_text_that_looks_like_one_stays_text():
    settings = (
        "pools.h100.price.perGpuHour=2.5,pools.h100.nodeSelector.driver=12.4,model=3.5,maxErrorRate=1e-3,"
        "load.stages[0].sweep.rate={0.5,2},workload.promptTokens.distribution=Normal,workload.promptTokens.mean=99.5"
    )
    values = {
        "pools": {"h100": {"price": {"perGpuHour": 2.5}, "nodeSelector": {"driver": "12.4"}}},
        "model": "3.5",
        "maxErrorRate": 0.001,
        "load": {"stages": [{"sweep": {"rate": [0.5, 2]}}]},
        "workload": {"promptTokens": {"distribution": "Normal", "mean": 99.5}},
    }
    from_set, from_file = set_values("latbench-compare", settings)[1], render("latbench-compare", values)[1]
    assert (from_set["metadata"]["name"], from_set["spec"]) == (from_file["metadata"]["name"], from_file["spec"])
    assert from_set["spec"]["targets"][0]["vllm"] == {"model": "3.5", "nodeSelector": {"driver": "12.4"}}
    settings = "limits.rate=0.5,prometheus.url=http://p,prometheus.gpuPeriodSeconds=2.5,monitoring.overdueHours=1.5"
    [operator] = [body for body in set_values("latbench-operator", settings) if body["kind"] == "Deployment"]
    given = json.loads(operator["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"])
    assert (given["limits"], given["prometheus"]["gpuPeriodS"]) == ({"rate": 0.5}, 2.5)


def test_each_example_of_values_gives_a_valid_search_or_gate(plane):
    examples = [yaml.safe_load(path.read_text()) for path in (COMPARE / "examples").iterdir()]
    benchmarks = [body for values in examples for body in render("latbench-compare", values)[1:]]
    plane.kubectl("create", "--dry-run=server", "-f", "-", text=yaml.safe_dump_all(benchmarks))
    for values, benchmark in zip(examples, benchmarks, strict=True):
        spec = parse_spec(benchmark["spec"])
        assert {target.name for target in spec.targets} == values["pools"].keys()
        assert spec.baseline_target in values["pools"] if "baseline" in values else spec.load.search.by == "Rate"


@pytest.mark.parametrize(
    ("values", "metrics"),
    [
        ({}, ["ttft", "tpot"]),
        ({"workload": {"api": "Embeddings"}}, ["e2e"]),
        ({"workload": {"api": "Rerank"}}, ["e2e"]),
    ],
)
def test_the_default_objectives_suit_the_api(values, metrics):
    _, benchmark = render("latbench-compare", values | {"pools": {"one": {"gpus": 1}}})
    assert [objective.metric for objective in parse_spec(benchmark["spec"]).objectives] == metrics


def test_pools_add_to_the_shared_settings_and_a_schedule_wraps_the_same_spec():
    values = {
        "vllm": {"args": ["--a"], "gpus": 2, "nodeSelector": {"zone": "x"}},
        "pools": {"one": {"args": ["--b"], "gpus": 1, "price": {"perGpuHour": 2}}, "two": {"nodeSelector": {"z": "y"}}},
        "load": {"stages": [{"rate": 1}]},
    }
    _, benchmark = render("latbench-compare", values)
    one, two = parse_spec(benchmark["spec"]).targets
    assert (one.vllm.args, one.vllm.gpus, one.price.per_gpu_hour, two.vllm.args) == (["--a", "--b"], 1, 2, ["--a"])
    assert (one.vllm.node_selector, two.vllm.node_selector) == ({"zone": "x"}, {"zone": "x", "z": "y"})
    extras = {"schedule": {"cron": "0 2 * * *"}, "podMonitor": {"enabled": True}}
    _, schedule, monitor = render("latbench-compare", values | extras)
    assert (schedule["metadata"]["name"], monitor["kind"]) == ("latbench", "PodMonitor")
    assert schedule["spec"] == {"schedule": "0 2 * * *", "timeZone": "UTC", "template": benchmark["spec"]}


def test_an_upgrade_or_an_uninstall_cancels_the_unfinished_comparison_and_erases_nothing(plane, ns, tmp_path):
    run("helm", "package", COMPARE, "--destination", tmp_path)
    [packaged] = tmp_path.glob("*.tgz")

    def helm(*args, **values):
        return run("helm", *args, "-n", ns.name, text=json.dumps(values), env=plane.env)

    def upgrade(url, price=None, **values):
        targets = [{"name": "a", "url": url} | ({"price": price} if price else {})]
        notes = helm("upgrade", "--install", "gpus", packaged, "-f", "-", targets=targets, **values)
        return notes.split("kubectl wait lb/")[1].split()[0]

    first = upgrade("http://one")
    coordinator = Coordinator(ns, first)
    assert upgrade("http://one", {"perGpuHour": 2}, demand={"rate": 3}, currency="EUR") == first
    time.sleep(1)  # Creation times are whole seconds.
    second = upgrade("http://two")
    ns.target_when(first, reason="Cancelling")
    coordinator.finish()
    assert f"{second} has taken its place" in ns.finished(first)["message"]
    assert (ns.result(first).comparison.rate, ns.result(first).comparison.currency) == (3, "EUR")
    coordinator = Coordinator(ns, second)
    helm("uninstall", "gpus")
    ns.target_when(second, reason="Cancelling")
    coordinator.finish()
    assert "its chart was uninstalled" in ns.finished(second)["message"]
    assert ns.result(first).targets[0].stages and ns.result(second).targets[0].stages


def test_uninstalling_a_schedule_cancels_its_run_and_leaves_no_run_to_the_garbage_collector(plane, ns):
    values = json.dumps({"targets": [{"name": "a", "url": "http://one"}], "schedule": {"cron": "0 2 * * *"}})
    run("helm", "install", "nightly", COMPARE, "-n", ns.name, "-f", "-", text=values, env=plane.env)
    ns.patch(SCHEDULE_KIND, "nightly", metadata={"annotations": {"latbench.dev/run-now": "1"}})
    name = Scheduled(ns, None).when(lambda status: "active" in status)["active"]
    run("helm", "uninstall", "nightly", "-n", ns.name, env=plane.env)
    assert ns.finished(name)["phase"] == "Cancelled"
    assert "ownerReferences" not in ns.get(KIND, name)["metadata"]


def test_a_pool_takes_the_settings_of_all_servers_and_those_of_its_own_engine():
    values = {
        "server": {"args": ["--all"], "gpus": 2, "nodeSelector": {"zone": "x"}},
        "vllm": {"args": ["--vllm"], "image": "vllm:1"},
        "sglang": {"args": ["--sglang"], "gpus": 4},
        "pools": {"one": {}, "two": {"engine": "sglang", "args": ["--two"]}},
    }
    _, benchmark = render("latbench-compare", values)
    shared = {"model": "Qwen/Qwen3-4B", "nodeSelector": {"zone": "x"}}
    assert benchmark["spec"]["targets"] == [
        {"name": "one", "vllm": shared | {"args": ["--all", "--vllm"], "gpus": 2, "image": "vllm:1"}},
        {"name": "two", "sglang": shared | {"args": ["--all", "--sglang", "--two"], "gpus": 4}},
    ]
