import json

import pytest
import yaml

from latbench.estimate import estimate_lines
from latbench.kube.api import API_VERSION
from latbench.manifest.reader import parse_spec
from latbench.spec.benchmark import KIND
from latbench_operator.pods.state import IDLE_STOP_MESSAGE
from support.cluster import Namespace, until
from support.control_plane import ROOT, process, run
from support.runs import LATBENCH
from support.stage_hand import Coordinator, new_pods, place, start, stop

COMPARE = ROOT / "charts/latbench-compare"


@pytest.fixture
def ns(plane, ns):
    return Namespace(plane.api, security="baseline")


def pool(name, price=2, **vllm):
    return {"name": name, "vllm": {"model": "Qwen/Qwen3-4B", **vllm}, "price": {"perGpuHour": price}}


def measure_next(ns, name):
    [server] = new_pods(ns, name, "server")
    start(ns, server)
    coordinator = Coordinator(ns, name)
    coordinator.finish()
    return coordinator


def test_a_server_that_loads_past_its_share_of_the_budget_is_removed(ns):
    ns.benchmark("tight", targets=[pool("a", gpus=2)], budget={"gpuHours": 4 / 3600})
    place(ns, new_pods(ns, "tight", "server")[0])
    status = ns.finished("tight")
    assert (status["phase"], status["verdict"]["reason"]) == ("Error", "BudgetExhausted")
    spend = ns.result("tight").spend
    assert spend.gpu_hours >= 0.999 * 4 / 3600 and spend.cost == pytest.approx(2 * spend.gpu_hours)
    assert status["spend"]["cost"] == pytest.approx(spend.cost, rel=0.001)
    until(lambda: not ns.children("tight", "server"))


def test_a_pool_that_stopped_itself_is_explained_and_is_run_again_alone(ns):
    ns.benchmark("pools", targets=[pool("a"), pool("b", price=1)], parallelism=1, budget={"cost": 30})
    allowance = measure_next(ns, "pools").observe().allowance
    assert (allowance.gpus, allowance.cost) == (1, 20)
    [server] = new_pods(ns, "pools", "server")
    [volume] = [volume for volume in server["spec"]["volumes"] if volume["name"] == "latbench-heartbeat"]
    mounted = volume["projected"]["sources"][0]["configMap"]["name"]
    until(lambda: ns.get("ConfigMap", mounted))
    stale = {"annotations": {"latbench.dev/heartbeat": "2020-01-01T00:00:00Z"}}
    ns.patch("ConfigMap", mounted, metadata=stale, data={"heartbeat": "stale"})
    place(ns, server)
    until(lambda: ns.get("ConfigMap", mounted)["data"]["heartbeat"] != "stale")
    stop(ns, server, exitCode=0, message=IDLE_STOP_MESSAGE + "\n")
    first = ns.finished("pools")
    assert (first["phase"], first["verdict"]["reason"]) == ("Error", "ServerLeftIdle")
    comparison = first["comparison"]
    assert (comparison["ranking"][0]["rank"], comparison["undecided"], comparison.get("winner")) == (1, ["b"], None)
    assert '{"spec": {"run": 2, "rerun": {"targets": ["b"]}}}' in ns.result("pools").verdict.notes[-1]

    ns.patch(KIND, "pools", spec={"run": 2, "rerun": {"targets": ["b"]}})
    assert measure_next(ns, "pools").run_config.target == "b"
    assert ns.finished("pools")["comparison"]["winner"] == "b"
    result = ns.result("pools")
    assert result.verdict.passed and result.targets[0].kept_from.startswith("pools, run 1")
    assert result.spend.gpu_hours == result.targets[1].spend.gpu_hours

    rerun = {"targets": ["b"], "keepFrom": "pools"}
    ns.benchmark("other", targets=[pool("a", gpus=2), pool("b")], rerun=rerun)
    assert "measured a with another target" in ns.finished("other")["message"]
    ns.benchmark("mended", targets=[pool("a", price=3), pool("b", gpus=2)], rerun=rerun)
    assert ns.target_when("mended", 1, phase="Preparing") and len(new_pods(ns, "mended", "server")) == 1


def test_the_command_runs_again_what_its_manifest_asks_for_whatever_was_patched_in(plane, ns, tmp_path):
    file = tmp_path / "two.yaml"

    def measured_after(names, *flags, **rerun):
        spec = {"targets": targets, "parallelism": 1, "load": {"stages": [{"rate": 1}]}, **rerun}
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "two"}, "spec": spec}
        command = [*LATBENCH, "-n", ns.name, "apply", *flags, file]
        file.write_text(json.dumps(manifest))
        with process(command, tmp_path / "log", plane.env):
            measure(names)

    def measure(names):
        for _ in names:
            Coordinator(ns, "two").finish()
        ns.finished("two")
        assert [target.name for target in ns.result("two").targets if not target.kept_from] == names

    targets = [{"name": name, "url": f"https://{name}.example.com"} for name in "ab"]
    measured_after(["a", "b"])
    ns.patch(KIND, "two", spec={"run": 2, "rerun": {"targets": ["b"]}})
    measure(["b"])
    measured_after(["a", "b"], "--again")
    measured_after(["a"], "--again", rerun={"targets": ["a"]})


def test_helm_measures_one_mended_pool_again_and_keeps_the_rest(plane, ns):
    def upgrade(gpus, *flags):
        values = {"pools": {"a": {}, "b": {"gpus": gpus}}, "load": {"stages": [{"rate": 1}]}, "parallelism": 1}
        args = ("upgrade", "--install", "gpus", COMPARE, "-n", ns.name, "-f", "-", *flags)
        return run("helm", *args, text=json.dumps(values), env=plane.env).split("kubectl wait lb/")[1].split()[0]

    first = upgrade(1)
    measure_next(ns, first)
    [server] = new_pods(ns, first, "server")
    place(ns, server)
    stop(ns, server, exitCode=1)
    assert "--set 'rerun.targets={b}'" in ns.finished(first)["verdict"]["notes"][-1]
    second = upgrade(2, "--set", "rerun.targets={b}")
    assert measure_next(ns, second).run_config.target == "b"
    status = ns.finished(second)
    assert status["phase"] == "Passed" and status["targets"][0]["keptFrom"].startswith(first)


PRICED = {"a": {"gpus": 2, "replicas": 3, "price": {"perGpuHour": 2.5}}, "b": {"startupTimeout": "1m30s"}}
TUNED = {
    "a": {"gpus": 4, "tune": {}},
    "b": {"gpus": 2, "tune": {"args": {"--kv-cache-dtype": ["auto", "fp8"], "--max-num-seqs": [8]}, "models": ["m"]}},
    "c": {"engine": "sglang", "gpus": 8, "tune": {"args": {"--tp-size": [2, 8]}, "env": {"FAST": [0, 1]}}},
    "d": {"gpus": 4, "args": ["--data-parallel-size=2"], "tune": {}},
}
HOSTED = {"name": "api", "url": "https://llm.example.com", "price": {"perRequest": 0.01}}


@pytest.mark.parametrize(
    "values",
    [
        {"pools": PRICED, "currency": "EUR"},
        {"pools": TUNED, "load": {"search": {"tolerance": 0.07}}},
        {"pools": PRICED, "server": {"tune": {}}},
        {"pools": PRICED, "schedule": {"cron": "0 2 * * *"}},
        {"pools": PRICED, "schedule": {"cron": "0 2 * * *"}, "gate": {"confirm": False}},
        {"pools": TUNED, "baseline": {"benchmark": "earlier"}},
        {"pools": PRICED, "load": {"search": {"tolerance": 0.02, "timeLimit": "1h"}}, "budget": {"gpuHours": 2}},
        {"pools": {"a": PRICED["a"]}, "targets": [HOSTED], "budget": {"cost": 90}},
        {"pools": {"a": {"fromDeployment": "llm"}}, "workload": {"conversation": {"turns": 2}}},
        {"pools": PRICED, "objectives": [{"metric": "itl", "percentile": 99.9, "max": "1s"}]},
        {
            "targets": [{"name": "u", "url": "http://u"}],
            "budget": {"gpuHours": 50},
            "load": {"search": {"tolerance": 0.2, "by": "Concurrency"}},
        },
    ],
)
def test_the_charts_notes_estimate_what_validate_does(plane, values):
    args = ("install", "gpus", COMPARE, "--dry-run=client", "-f", "-", "-o", "json")
    release = json.loads(run("helm", *args, text=json.dumps(values), env=plane.env))
    [resource] = [body for body in yaml.safe_load_all(release["manifest"]) if body["kind"].startswith(KIND)]
    is_scheduled = "schedule" in values
    spec = parse_spec(resource["spec"]["template"] if is_scheduled else resource["spec"])
    expected = "\n".join(estimate_lines(spec, [], is_scheduled))
    assert expected.count("Tuning") == sum(
        "tune" in values.get("server", pool) for pool in values.get("pools", {}).values()
    )
    assert expected and release["info"]["notes"].startswith(
        f"{expected}\n\nThe comparison {'runs at' if is_scheduled else 'is'}"
    )
