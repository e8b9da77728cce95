"""Runs benchmarks, and keeps what this version stores in tests/fixtures/VERSION. After `make cluster`:

PYTHONPATH=tests tests/cluster/cluster.sh exec .venv/bin/python -m release.store_fixtures
"""

import json
import os
import tempfile

import yaml

from latbench import __version__
from latbench.kube.api import Api
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import conditions, until
from support.control_plane import ROOT
from support.deployed import SHORT, Playground, shell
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


def serve(ns, slowdown):
    """On the GPU type that the operator tests' node has, so that runs there can be compared with these."""
    ns.serve("llm", f"--slowdown={slowdown}")
    pool = {"nodeSelector": {PRODUCT: GPU_NODE[PRODUCT]}, "tolerations": [{"operator": "Exists"}]}
    ns.patch("Deployment", "llm", spec={"template": {"spec": pool}})
    ns.kubectl("rollout", "status", "deployment/llm")
    until(lambda: len(ns.find("Pod", "app=llm")) == 1)


def measure_a_mix(ns):
    serve(ns, 3)
    ns.await_scrapes(1)
    ns.benchmark(
        "mix",
        targets=[{"name": "prod", "service": {"name": "llm"}, "price": {"perGpuHour": 1}}],
        workload={"mix": MIX},
        load={"warmup": "2s", "stages": [{"name": "steady", "rate": 3, "duration": "10s"}]},
        objectives=OBJECTIVES,
    )
    assert (status := ns.measured("mix"))["phase"] == "Passed", status["message"]


def compare_pools(ns):
    chart = ROOT / "charts/latbench-compare"
    # Slow servers, beside which a busy machine's pauses are small.
    values = (chart / "examples/simulated.yaml").read_text().replace("step-ms=100", "step-ms=700")
    values = yaml.safe_load(values.replace("seqs=2", "seqs=1").replace("seqs=4", "seqs=2")) | {
        "workload": FEW_TOKENS,
        "objectives": [{"metric": "ttft", "percentile": 50, "max": "1750ms"}],
        # By rate, a search of servers this slow would take many minutes.
        "load": {"warmup": "1s", "search": {"by": "Concurrency", "tolerance": 0.1, "timeLimit": "2m"}},
    }
    notes = shell("helm", "install", "gpus", chart, "-n", ns.name, "-f", "-", text=json.dumps(values))
    status = ns.measured(notes.split("kubectl wait lb/")[1].split()[0])
    assert status["phase"] == "Passed", status["message"]


def record_a_regression(ns):
    """The schedule is suspended, so that it stays as it is whenever it is opened."""
    load = {"warmup": "0s", "stages": [{"name": "single", "concurrency": 1, "requests": 8}]}
    template = {"targets": [{"name": "prod", "service": {"name": "llm"}}], "workload": FEW_TOKENS, "load": load}
    schedule = Scheduled(ns, template | {"objectives": OBJECTIVES}, suspend=True, successfulRunsHistoryLimit=1)

    schedule.after_valid_run()
    schedule.after_valid_run()
    ns.kubectl("delete", "deployment,service", "llm", "--cascade=foreground")
    serve(ns, 4.5)
    assert conditions(status := schedule.after_valid_run())["Regressed"]["status"] == "True", status["message"]


def store(ns):
    def latbench(*words):
        return shell(*LATBENCH, *words, "-n", ns.name)

    objects = [*ns.find(SCHEDULE_KIND), *ns.find(KIND)]
    objects += ns.find("ConfigMap", "latbench.dev/component=result") + ns.find("ConfigMap", "latbench.dev/history")
    (FOLDER / "results").mkdir(parents=True)
    for body in objects:
        del body["metadata"]["managedFields"], body["metadata"]["resourceVersion"]
        if body["kind"] == KIND:
            name = body["metadata"]["name"]
            (FOLDER / f"results/{name}.json").write_text(latbench("report", f"lb/{name}", "--format=json"))
    with tempfile.TemporaryDirectory() as folder:
        local = run_undisturbed(folder, f"http://llm.{ns.name}.svc.cluster.local:8000", workload=FEW_TOKENS)
        (FOLDER / "results/local.json").write_bytes((local.folder / "result.json").read_bytes())
    (FOLDER / "objects.json").write_text(json.dumps(objects, indent=1) + "\n")
    (FOLDER / "history.json").write_text(latbench("history", "export", "nightly"))


if __name__ == "__main__":
    assert not FOLDER.exists(), f"{FOLDER} exists, and a released version's fixtures never change"
    os.environ["E2E_IMAGE"] = "latbench:dev"
    playground = Playground(Api.connect(os.environ["KUBECONFIG"]), security="baseline")
    try:
        for step in (measure_a_mix, compare_pools, record_a_regression, store):
            print(step.__name__, flush=True)
            step(playground)
    finally:
        playground.api.delete(playground.body)
