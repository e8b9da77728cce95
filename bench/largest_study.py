"""Ten targets of the largest allowed size through the operator, on a loopback API server. `make largest` runs it."""

import tempfile
import time
from pathlib import Path

import psutil

from latbench.driver import Measurements
from latbench.kube.channel import ControlChannel
from latbench.kube.storage import pack_measurements, unpack_measurements
from latbench.spec.size import json_bytes
from support.cluster import Namespace, until
from support.control_plane import ControlPlane, render
from support.largest import fullest_target, largest_spec
from support.stage_hand import GPU_NODE, Coordinator, stop

NAME = "largest"
MAX_STEP_S = 600


def peak_mb(process):
    [line] = [line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line]
    return int(line.split()[1]) >> 10


def has_new_coordinator(ns):
    return any("nodeName" not in pod["spec"] for pod in ns.children(NAME, "coordinator"))


def measure(ns, operator):
    spec = largest_spec()
    content = pack_measurements(Measurements(target=fullest_target("any"), finished=True))
    stages = [stage.name for stage in unpack_measurements(content).target.stages]
    started_at, cpu_at_start_s = time.monotonic(), sum(operator.cpu_times()[:2])

    def row(step):
        cpu_s = sum(operator.cpu_times()[:2]) - cpu_at_start_s
        print(f"| {step} | {time.monotonic() - started_at:.0f} | {cpu_s:.0f} | {peak_mb(operator)} |", flush=True)

    print("| Until | Seconds | The operator's CPU seconds | Its peak MB |\n|---|---|---|---|")
    ns.benchmark(NAME, **spec)
    for number in range(1, len(spec["targets"]) + 1):
        until(lambda: has_new_coordinator(ns), MAX_STEP_S, every_s=1)
        coordinator = Coordinator(ns, NAME)
        for worker in coordinator.workers:
            stop(ns, worker, exitCode=0)
        ns.api.patch("ConfigMap", ns.name, coordinator.arguments[-1], content)
        ns.api.patch("ConfigMap", ns.name, coordinator.arguments[-2], ControlChannel(finished=True).content())
        row(f"Target {number} has saved")
    status = until(lambda: "finishedAt" in (status := ns.status(NAME)) and status, MAX_STEP_S, every_s=1)
    row("Finished")
    result = ns.result(NAME)
    assert not any(target.error and target.error.reason == "CoordinatorCrashed" for target in result.targets)
    assert [[stage.name for stage in target.stages] for target in result.targets] == [stages] * len(spec["targets"])
    print(
        f"\nThe result takes {len(status['resultConfigMaps'])} ConfigMaps, and the status {json_bytes(status)} bytes."
    )


def main():
    [deployment] = [body for body in render("latbench-operator", {}) if body["kind"] == "Deployment"]
    print(f"The chart gives the operator {deployment['spec']['template']['spec']['containers'][0]['resources']}.\n")
    with tempfile.TemporaryDirectory() as folder, ControlPlane(Path(folder)) as plane:
        plane.start().api.create({"kind": "Node", "metadata": {"name": "gpu-node", "labels": GPU_NODE}})
        with plane.operator({}) as operator:
            ns = Namespace(plane.api)
            ns.benchmark("first", targets=[{"name": "a", "url": "http://host"}], cancel=True)
            ns.finished("first")
            try:
                measure(ns, psutil.Process(operator.pid))
            finally:
                print((plane.folder / "operator.log").read_text()[-1500:])


if __name__ == "__main__":
    main()
