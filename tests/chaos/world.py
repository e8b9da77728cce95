"""What the trials share: the cluster, its operator, and the witness."""

import os
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

from chaos.witness import Witness
from latbench.kube.api import Api, ApiError
from support.cluster import until

CLUSTER = Path(__file__).parents[1] / "cluster/cluster.sh"
HOME = "latbench"
OPERATOR = "latbench-operator"
OPERATOR_PODS = "app.kubernetes.io/name=latbench-operator"


class PatientApi(Api):
    """Sits out an API server that is away, and one that has only just come back."""

    def call(self, *args, **options):
        deadline = time.monotonic() + 600
        while True:
            try:
                return super().call(*args, **options)
            except ApiError as error:
                starting = time.monotonic() - self.unreachable_at < 10
                if not (error.is_outage or starting) or time.monotonic() > deadline:
                    raise
                time.sleep(0.5)


class World:
    def __init__(self, seed, outage_s):
        self.seed, self.outage_s = seed, outage_s
        self.api = PatientApi.connect(os.environ["KUBECONFIG"])
        self.witness = Witness()
        self.turns = defaultdict(threading.Lock)
        """By shared thing, so that one trial at a time disturbs it."""
        self._outages = []

    @contextmanager
    def operator_cannot_act(self):
        self._outages.append(outage := [time.monotonic(), None])
        try:
            yield
        finally:
            outage[1] = time.monotonic()

    def clock(self):
        """Seconds in which the operator could act."""
        now, lost_s, counted = time.monotonic(), 0, 0
        for start, end in self._outages[:]:
            lost_s += max((end or now) - max(start, counted), 0)
            counted = max(counted, end or now)
        return now - lost_s

    def cluster(self, *args):
        return subprocess.run([CLUSTER, *args], capture_output=True, text=True)

    def scale(self, deployment, replicas, selector):
        self.api.patch("Deployment", HOME, deployment, {"spec": {"replicas": replicas}})

        def is_there():
            pods = self.api.find("Pod", HOME, selector)
            ready = [
                pod for pod in pods if all(c["ready"] for c in pod["status"].get("containerStatuses", [{"ready": 0}]))
            ]
            return len(pods) == len(ready) == replicas

        until(is_there, timeout_s=900, every_s=0.5)

    def kill(self, pod, how):
        """Returns whether the pod was still there to be killed."""
        metadata = pod["metadata"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if how == "SIGKILL":
            container = pod["status"]["containerStatuses"][0].get("containerID", "").removeprefix("containerd://")
            kill = ["ctr", "-n", "k8s.io", "task", "kill", "-s", "KILL", container]
            return not self.cluster("node", pod["spec"]["nodeName"], *kill).returncode
        with suppress(ApiError):
            if how == "evicted":
                eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
                return self.api.call("POST", f"{path}/eviction", eviction | {"metadata": {"name": metadata["name"]}})
            return self.api.call("DELETE", path, {"gracePeriodSeconds": 0} if how == "force-deleted" else {})
        return False
