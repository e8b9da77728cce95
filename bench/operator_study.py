"""The operator's delays, and its cost with many benchmarks stored. `make scale` runs it on the test cluster."""

import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from chaos.trial import NAME, Trial
from chaos.world import HOME, OPERATOR, OPERATOR_PODS, World
from latbench.kube.api import API_VERSION
from latbench.spec.benchmark import KIND
from support.cluster import Namespace, until
from support.deployed import shell

RUNS = 10
STORED = 2000
IDLE_S = 60
SCRAPE_INTERVAL_S = 1


def delays_s(world, number):
    """From kubectl apply to the first request, and from the last reply to Finished."""
    trial = Trial(world, number, None)
    trial.kind = "service"
    trial.serve()
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": NAME}, "spec": trial.next_spec()}
    applied = time.time()
    shell("kubectl", "apply", "-n", trial.ns.name, "-f", "-", text=json.dumps(manifest))
    shell("kubectl", "wait", "-n", trial.ns.name, f"lb/{NAME}", "--for=condition=Finished", "--timeout=5m")
    finished, benchmark, [target] = time.time(), trial.ns.get(KIND, NAME), trial.ns.result(NAME).targets
    trial.discard()
    until(lambda: not world.api.get("Namespace", None, trial.ns.name), every_s=1)
    first = trial.requests()[0].at, trial.requests("first")[0].at
    return benchmark, (*(at - applied for at in first), finished - target.stages[-1].window.drained)


def store(ns, model):
    """Copies of a real run, with 1 to 6 times its targets. Returns the mean size of their statuses."""

    def copy(number):
        created = ns.create(KIND, f"done-{number}", spec=model["spec"])
        status = model["status"] | {"targets": model["status"]["targets"] * (1 + number % 6)}
        ns.api.replace(created | {"status": status}, "status")
        return len(json.dumps(status, separators=(",", ":")))

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(copy, range(STORED))) / STORED


def add_waiting(ns):
    """Fifty: for a server that another benchmark holds, for GPUs, and for a server with no pods."""
    hosted = [{"name": "a", "url": "http://llm.invalid"}]
    ns.benchmark("holder", targets=hosted, podTemplate={"spec": {"readinessGates": [{"conditionType": "never"}]}})
    ns.target_when("holder", reason="NotReady")
    ns.create("Service", "empty", spec={"selector": {"app": "none"}, "ports": [{"port": 8000}]})
    gpus = [{"name": "a", "vllm": {"model": "m", "gpus": 16, "schedulingTimeout": "1h"}}]
    kinds = [("Queued", hosted)] * 20 + [("Unschedulable", gpus)] * 20
    kinds += [("TargetNotReady", [{"name": "a", "service": {"name": "empty"}}])] * 10
    for number, (_, targets) in enumerate(kinds):
        ns.benchmark(f"waiting-{number:02}", targets=targets)
    for number, (reason, _) in enumerate(kinds):
        ns.target_when(f"waiting-{number:02}", reason=reason)


def operator_process():
    [process] = (one for one in psutil.process_iter(["cmdline"]) if "latbench_operator" in (one.info["cmdline"] or []))
    return process


def peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{operator_process().pid}/status").read_text())[1]) * 1024 / 1e6


def idle(ns):
    """The operator's share of a core, and how many benchmarks it wrote to."""

    def state():
        versions = {body["metadata"]["resourceVersion"] for body in ns.api.find(KIND, ns.name, metadata_only=True)}
        return sum(operator_process().cpu_times()[:2]), versions

    time.sleep(IDLE_S)  # Until the polls have slowed to their final pace.
    cpu_s, versions = state()
    time.sleep(IDLE_S)
    later_cpu_s, later_versions = state()
    return (later_cpu_s - cpu_s) / IDLE_S, len(later_versions - versions)


def resumes_s(world, ns, name):
    """From asking for a new operator pod until it has ended a benchmark that it lists after all the finished ones."""
    world.scale(OPERATOR, 0, OPERATOR_PODS)
    ns.patch(KIND, name, spec={"cancel": True})
    began = time.monotonic()
    world.api.patch("Deployment", HOME, OPERATOR, {"spec": {"replicas": 1}})
    ns.finished(name)
    return time.monotonic() - began


def main():
    world = World(seed=0, outage_s=0)
    benchmarks, delays = zip(*(delays_s(world, number) for number in range(RUNS)), strict=True)
    preflight, load, end = zip(*delays, strict=True)
    ns = Namespace(world.api, security="baseline")
    world.scale(OPERATOR, 0, OPERATOR_PODS)
    status_bytes = store(ns, benchmarks[0])
    world.scale(OPERATOR, 1, OPERATOR_PODS)
    add_waiting(ns)
    core_share, writes = idle(ns)
    peaks, resumes = [peak_mb()], []
    for name in ("waiting-49", "waiting-48", "waiting-47"):
        resumes.append(resumes_s(world, ns, name))
        time.sleep(10)  # For the passes over the others.
        peaks.append(peak_mb())
    ns.api.delete(ns.body)
    print(f"{STORED} finished benchmarks, with statuses of {status_bytes / 1e3:.0f} kB on average")
    figures = [
        ("kubectl apply to the first request, s", preflight, 10),
        ("kubectl apply to the first request after preflight, s", load, 10),
        ("Last reply to Finished, s", end, 5 + SCRAPE_INTERVAL_S),
        ("Peak memory, MB", peaks, 250),
        ("Restart to work resumed, s", resumes, 15),
        ("Idle, % of a core", [100 * core_share], 5),
        ("Idle, statuses written", [writes], 1),
    ]
    for name, values, limit in figures:
        print(f"{name}: median {median(values):.1f}, worst {max(values):.1f}; must be under {limit}")
    return any(max(values) >= limit for _, values, limit in figures)


if __name__ == "__main__":
    sys.exit(main())
