"""The real operator, coordinator and worker, with ::1 as every pod's address. They listen on fixed ports."""

import sys
from contextlib import ExitStack

import requests

from support.cluster import Namespace
from support.control_plane import ControlPlane, process
from support.deployed import SHORT, SLOW
from support.simulator import simulator
from support.stage_hand import new_pods, place, set_state


def test_a_managed_server_is_measured_where_pods_have_only_ipv6_addresses(tmp_path):
    with ExitStack() as stack:
        plane = stack.enter_context(ControlPlane(tmp_path)).start()
        stack.enter_context(plane.operator({}, POD_IP="::1", LATBENCH_METRICS_ADDRESS=":9090"))
        port = int(stack.enter_context(simulator("--host=::1", *SLOW)).rpartition(":")[2])
        ns = Namespace(plane.api, security="baseline")
        template = {"spec": {"containers": [{"name": "vllm", "ports": [{"containerPort": port}]}]}}
        load = {"warmup": "0s", "stages": [{"concurrency": 1, "requests": 2}]}
        target = {"name": "six", "vllm": {"model": "m", "podTemplate": template}}
        ns.benchmark("six", targets=[target], workload=SHORT, load=load)

        def started(component):
            [pod] = new_pods(ns, "six", component)
            place(ns, pod)
            ready = [{"type": "Ready", "status": "True"}]
            set_state(ns, pod, {"running": {}}, phase="Running", podIP="::1", conditions=ready)
            return pod["spec"]["containers"][0]["args"]

        assert "--host=::" in started("server")
        for component in ("coordinator", "worker"):
            command = [sys.executable, "-m", "latbench", *started(component)]
            stack.enter_context(process(command, tmp_path / f"{component}.log", plane.env))
        ns.finished("six")
        [stage] = ns.result("six").targets[0].stages
        assert (stage.requests.succeeded, stage.server.requests) == (2, 2)
        assert "latbench_operator_info" in requests.get("http://[::1]:9090/metrics", timeout=30).text
        assert requests.get("http://[::1]:8080/healthz", timeout=30).ok
