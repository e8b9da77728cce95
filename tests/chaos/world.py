"""What the trials share: the cluster, its operator, and the witness."""

import json
import os
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

from chaos.witness import HOST, Witness
from latbench.kube.api import API_VERSION, Api, ApiError
from support.cluster import until
from support.control_plane import ROOT
from support.webhook import Webhook, channel

CLUSTER = Path(__file__).parents[1] / "cluster/cluster.sh"
HOME = "latbench"
OPERATOR = "latbench-operator"
OPERATOR_PODS = "app.kubernetes.io/name=latbench-operator"
SPARE_NODE = "a100-1"
"""Only the pods of a trial that is to lose a node go there."""
SPARE_TAINT = {"key": "latbench.dev/spare", "effect": "NoSchedule"}


def on_the_spare_node(evicted_after_s, one_replica_only=False):
    """For a pod that goes there if it can. Kubernetes would evict it from a lost node only after 300 s."""
    spare = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [SPARE_NODE]}]}
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"role": "server"}}}
    apart["matchLabelKeys"] = ["app", "latbench.dev/target"]  # Only from the other replicas of its own target.
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    nodes = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": spare}],
        required: {"nodeSelectorTerms": [anywhere]},  # In place of the one that keeps load pods off GPU nodes.
    }
    lost = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "tolerationSeconds": evicted_after_s}
    tolerated = [{"key": "nvidia.com/gpu"}, SPARE_TAINT, lost]
    return {
        "affinity": {"nodeAffinity": nodes} | ({"podAntiAffinity": {required: [apart]}} if one_replica_only else {}),
        "tolerations": [taint | {"operator": "Exists"} for taint in tolerated],
    }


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
        self.webhook = None
        self.watched = {}
        """By uid, each benchmark as it was last seen."""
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

    def on_node(self, node, *command):
        """As `cluster.sh node`, which takes too long to start."""
        pid = (Path(os.environ["CLUSTER_DIR"]) / "run/nodes" / node / "pid").read_text().strip()
        return subprocess.run(["nsenter", "-t", pid, "--net", "--mount", *command], capture_output=True, text=True)

    def watch_benchmarks(self):
        """Spares the lanes their polling, which on a busy machine would make their faults late."""
        command = ["kubectl", "get", "--raw", f"/apis/{API_VERSION}/latencybenchmarks?watch=true"]

        def watch():
            while True:
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                    for line in process.stdout:
                        with suppress(ValueError, KeyError):  # An error, or a line that an outage cut short.
                            benchmark = json.loads(line)["object"]
                            self.watched[benchmark["metadata"]["uid"]] = benchmark
                self.watched.clear()
                time.sleep(1)

        threading.Thread(target=watch, daemon=True).start()

    def listen_for_notices(self):
        with tempfile.TemporaryDirectory() as folder:
            self.webhook = Webhook(Path(folder), host=HOST)
        url = {"chaos": f"{self.webhook.url}/chaos"}
        self.api.create({"kind": "Secret", "metadata": {"name": "slack", "namespace": HOME}, "stringData": url})
        self.set_values({"notices": {"channels": [channel("chaos")]}})

    def set_values(self, values):
        upgrade = ["helm", "upgrade", "latbench", ROOT / "charts/latbench-operator", "-n", HOME, "--reuse-values"]
        command = [*upgrade, "--values", "-", "--wait"]
        subprocess.run(command, input=json.dumps(values), text=True, check=True, stdout=subprocess.DEVNULL)

    def set_spare_node_aside(self):
        taints = self.api.get("Node", None, SPARE_NODE)["spec"]["taints"]
        self.api.patch("Node", None, SPARE_NODE, {"spec": {"taints": [*taints, SPARE_TAINT]}})
        # So that no lane waits for a GPU.
        gpus = {key: {"nvidia.com/gpu": "32"} for key in ["capacity", "allocatable"]}
        self.api.call("PATCH", "/api/v1/nodes/h100-1/status", {"status": gpus})

    @contextmanager
    def dropping(self, node, *matches):
        """Drops these packets in a node's own network namespace, where those of its pods pass too."""
        table = f"ip chaos{threading.get_native_id()}"
        rules = "".join(f"{match} drop; " for match in matches)
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority -1; {rules}}}; "
            for hook in ("input", "forward", "output")
        )
        self.on_node(node, "nft", f"table {table} {{ {chains}}}").check_returncode()
        try:
            yield
        finally:
            self.on_node(node, "nft", f"delete table {table}").check_returncode()

    def await_spare_node(self):
        def is_back():
            taints = self.api.get("Node", None, SPARE_NODE)["spec"]["taints"]
            return not any(taint["key"].startswith("node.kubernetes.io/") for taint in taints)

        until(is_back, timeout_s=900, every_s=1)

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
            [status, *_] = pod["status"].get("containerStatuses", [{}])
            container = status.get("containerID", "").removeprefix("containerd://")
            kill = ["ctr", "-n", "k8s.io", "task", "kill", "-s", "KILL", container]
            return not self.on_node(pod["spec"]["nodeName"], *kill).returncode
        with suppress(ApiError):
            if how == "evicted":
                eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
                return self.api.call("POST", f"{path}/eviction", eviction | {"metadata": {"name": metadata["name"]}})
            return self.api.call("DELETE", path, {"gracePeriodSeconds": 0} if how == "force-deleted" else {})
        return False
