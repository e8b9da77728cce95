"""Runs benchmarks side by side, and keeps what this version stores in tests/fixtures/VERSION. See `make fixtures`."""

import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import yaml

from latbench import __version__
from latbench.kube.api import Api
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import conditions, until
from support.control_plane import ROOT
from support.deployed import SHORT, Playground, service, shell, side_by_side
from support.manual import manual
from support.runs import LATBENCH, run_undisturbed
from support.scheduled import Scheduled
from support.stage_hand import GPU_NODE

FOLDER = ROOT / "tests/fixtures" / __version__
PRODUCT = "nvidia.com/gpu.product"
OBJECTIVES = [{"metric": "ttft", "percentile": 90, "max": "10s"}]
FEW_TOKENS = SHORT | {"outputTokens": 2}
MIX = [
    {"name": "short", **FEW_TOKENS},
    {"name": "chat", **FEW_TOKENS, "conversation": {"turns": 2, "thinkTime": "100ms"}},
]
# The runs share the host's cores, and fixtures are kept for their form, not for their figures.
LENIENT = {"workers": 1, "timingTolerance": {"absolute": "1s"}}
ONE_AT_A_TIME = LENIENT | {"warmup": "0s", "stages": [{"name": "single", "concurrency": 1, "requests": 8}]}


def measure_a_mix(ns):
    ns.serve("chat")
    ns.benchmark(
        "mix",
        targets=[service("chat", "prod") | {"price": {"perGpuHour": 1, "gpus": 1}}],
        workload={"mix": MIX},
        load=LENIENT | {"warmup": "2s", "stages": [{"name": "steady", "rate": 3, "duration": "10s"}]},
        objectives=OBJECTIVES,
    )
    assert (status := ns.measured("mix"))["phase"] == "Passed", status["message"]


def measure_a_url(ns, folder):
    ns.serve("local")
    ns.kubectl("rollout", "status", "deployment/local")
    [pod] = ns.find("Pod", "app=local")
    url = f"http://{pod['status']['podIP']}:8000"
    local = run_undisturbed(folder, url, workload=FEW_TOKENS, load=LENIENT)
    assert local.code == 0, local.output


def search_and_tune_pools(ns):
    chart = ROOT / "charts/latbench-compare"
    # Fast servers, whose searches are short.
    text = (chart / "examples/simulated.yaml").read_text().replace("step-ms=100", "step-ms=20")
    values = yaml.safe_load(text.replace("seqs=4", "seqs=8").replace("seqs=2", "seqs=6")) | {
        "objectives": [{"metric": "ttft", "percentile": 50, "max": "300ms"}],
        "load": LENIENT | {"warmup": "1s", "search": {"tolerance": 0.5, "timeLimit": "90s"}},
        "demand": {"rate": 100},
        "budget": {"gpuHours": 10},
    }
    # One candidate beside the baseline: two replicas with a GPU each.
    only_the_split = {"args": {"--max-num-seqs": [False], "--max-num-batched-tokens": [False]}}
    values["pools"]["a100"] |= {"gpus": 2, "tune": only_the_split}
    notes = shell("helm", "install", "gpus", chart, "-n", ns.name, "-f", "-", text=json.dumps(values))
    status = ns.finished(name := notes.split("kubectl wait lb/")[1].split()[0], timeout_s=600)
    a100, h100 = (result := ns.result(name)).targets
    assert status["phase"] == "Passed" and a100.tuning.finished and result.spend, status["message"]
    assert a100.capacity.model or h100.capacity.model, h100.capacity.message


def compare_in_rounds(ns):
    ns.serve("before", "--slowdown=0.5")
    ns.serve("after", "--slowdown=0.75")
    ns.benchmark(
        "paired",
        targets=[service("before"), service("after")],
        workload=FEW_TOKENS,
        load=ONE_AT_A_TIME,
        baseline={"target": "before", "maxRounds": 4},
    )
    status = ns.finished("paired", timeout_s=600)
    assert conditions(status)["Passed"]["reason"] == "Regressed", status["message"]


def serve_production(ns, slowdown):
    """On the GPU type that the operator tests' node has, so that runs there can be compared with these."""
    ns.serve("llm", f"--slowdown={slowdown}")
    pool = {"nodeSelector": {PRODUCT: GPU_NODE[PRODUCT]}, "tolerations": [{"operator": "Exists"}]}
    ns.patch("Deployment", "llm", spec={"template": {"spec": pool}})
    ns.kubectl("rollout", "status", "deployment/llm")
    until(lambda: len(ns.find("Pod", "app=llm")) == 1)


def confirm_a_regression(ns):
    """The schedule is suspended, so that it stays as it is whenever it is opened."""
    serve_production(ns, 1)
    template = {"targets": [service("llm", "prod")], "workload": FEW_TOKENS, "load": ONE_AT_A_TIME}
    schedule = Scheduled(ns, template | {"objectives": OBJECTIVES}, suspend=True, successfulRunsHistoryLimit=1)
    schedule.after_valid_run()
    schedule.after_valid_run()
    ns.kubectl("delete", "deployment,service", "llm", "--cascade=foreground")
    serve_production(ns, 1.6)
    assert conditions(status := schedule.after_valid_run())["Regressed"]["status"] == "True", status["message"]
    assert ns.result(status["lastRun"]["name"]).targets[0].confirmation


def store(ns, local_result):
    def latbench(*words):
        return shell(*LATBENCH, *words, "-n", ns.name)

    objects = [*ns.find(SCHEDULE_KIND), *ns.find(KIND)]
    objects += ns.find("ConfigMap", "latbench.dev/component=result") + ns.find("ConfigMap", "latbench.dev/history")
    files = {"results/local.json": local_result.read_text(), "history.json": latbench("history", "export", "nightly")}
    for body in objects:
        del body["metadata"]["managedFields"], body["metadata"]["resourceVersion"]
        if body["kind"] == KIND:
            name = body["metadata"]["name"]
            files[f"results/{name}.json"] = latbench("report", f"lb/{name}", "--format=json")
    for name, content in {"objects.json": objects, "manual.json": manual()}.items():
        files[name] = json.dumps(content, indent=1) + "\n"
    (FOLDER / "results").mkdir(parents=True)
    for name, text in files.items():
        (FOLDER / name).write_text(text)


def timed(step, *arguments):
    started = time.monotonic()
    step(*arguments)
    print(f"{step.__name__}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    playground = Playground(Api.connect(os.environ["KUBECONFIG"]), security="baseline")
    with tempfile.TemporaryDirectory() as scratch:
        steps = (search_and_tune_pools, confirm_a_regression, compare_in_rounds, measure_a_mix)
        side_by_side(
            *(partial(timed, step, playground) for step in steps), partial(timed, measure_a_url, playground, scratch)
        )
        timed(store, playground, Path(scratch, "out/result.json"))
    print(f"Stored {FOLDER.relative_to(ROOT)}")
