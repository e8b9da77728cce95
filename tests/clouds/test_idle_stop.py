"""The idle stop on a real kubelet, with a shorter limit."""

import os
import time

from latbench_operator.manifests import idle_stop
from latbench_operator.manifests.overlay import make_pod
from latbench_operator.names import ChildNames, name_of
from latbench_operator.pods.diagnosis import pod_failure
from support.cluster import until

SILENCE_S = 100


def test_a_server_ends_once_its_heartbeat_stops_and_goes_on_while_a_load_reports(ns, monkeypatch):
    monkeypatch.setattr(idle_stop, "MAX_SILENCE_S", SILENCE_S)
    container = {"name": "vllm", "image": os.environ["E2E_IMAGE"], "command": ["sleep", "infinity"]}
    template = {
        "spec": {"containers": [container, container | {"name": "sidecar"}], "terminationGracePeriodSeconds": 1}
    }
    owner = ns.create("ConfigMap", "owner") | {"spec": {"run": 1}}
    pods = {}
    for target in ("left", "loaded"):
        names = ChildNames(owner, target)
        pod = idle_stop.with_idle_stop(make_pod(names.child("Pod", "server"), 3600, template), names)
        del pod["metadata"]["labels"]["latbench.dev/run"]  # The operator would remove a pod of no benchmark.
        pods[target] = name_of(ns.api.create(pod))
    link = name_of(ns.create("ConfigMap", names.name("link")))

    def has_ended():
        ns.patch("ConfigMap", link, data={"progress": str(time.time())})
        return ns.get("Pod", pods["left"])["status"]["phase"] in ("Failed", "Succeeded")

    until(has_ended, SILENCE_S + 200, every_s=2)
    assert pod_failure(ns.get("Pod", pods["left"])).reason == "ServerLeftIdle"
    assert all("running" in each["state"] for each in ns.get("Pod", pods["loaded"])["status"]["containerStatuses"])
