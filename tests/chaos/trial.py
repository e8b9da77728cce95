"""One benchmark in a namespace of its own, and the means to disturb it."""

import os
import random
import time
from contextlib import suppress
from pathlib import Path

from latbench.kube.api import ApiError
from latbench.spec.benchmark import KIND
from support.cluster import Namespace, until

NAME = "trial"
# By stage: its output tokens, by which the witness knows it, and its requests. The last two run on without a break.
PLAN = {"first": (2, 4), "second": (3, 8), "third": (4, 9)}
_LOADS = {
    "first": {"concurrency": 2, "requests": 4},
    "second": {"rate": 2, "duration": "4s", "arrivals": "Constant"},
    "third": {"rate": 2, "rampTo": 4, "duration": "3s", "arrivals": "Constant"},
}
# A moment is one of these, and up to two seconds more.
MILESTONES = ("applied", "load pods", "preflight", "first", "second", "third", "last request")
# Far less than the operator's own deadlines. The clock stands while the operator cannot act.
PATIENCE_S = 300
# So that every lane's workers fit the one node.
_WORKER = {"name": "worker", "resources": {"requests": {"cpu": "120m"}}}
_SERVER = Path(__file__).with_name("server.py").read_text()


class Trial:
    def __init__(self, world, number, fault):
        self.world, self.number, self.fault, self.api = world, number, fault, world.api
        self.draw = random.Random(f"{world.seed}-{number}")
        self.kind = self.draw.choice(["service", "deployment", "vllm"])
        self.workers = self.draw.choice([1, 1, 2])
        self.replicas = 1
        self.milestone, self.delay_s = self.draw.choice(MILESTONES), self.draw.uniform(0, 2)
        self.server_image = os.environ["E2E_IMAGE"]
        self.target, self.load_pods = {}, {}
        self.how = ""
        self.causes = set()
        """The reasons that are true. With none, it must pass."""
        self.may_pass = True
        self.hit = None
        """When a target's pod that the load was using was taken away."""
        self.deleted = {}
        """By run, when its benchmark was deleted."""
        self.runs = []
        self.stages_done = 0
        """The most that the status has shown."""
        self._deadline = None
        self.ns = Namespace(self.api, security="baseline")

    @property
    def run(self):
        return self.runs[-1]

    def _server(self):
        return {
            "name": "vllm",
            "image": self.server_image,
            "command": ["python", "-c", _SERVER],
            "env": [{"name": "WITNESS", "value": self.world.witness.address}],
            "ports": [{"containerPort": 8000}],
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
            "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 20},
        }

    def _target(self):
        pod = {"spec": {"containers": [self._server()], "terminationGracePeriodSeconds": 2}}
        if self.kind == "vllm":
            return {
                "vllm": {
                    "model": "simulated",
                    "image": self.server_image,
                    "replicas": self.replicas,
                    "podTemplate": pod,
                }
            }
        labels = {"app": "llm"}
        pod["spec"]["tolerations"] = [{"operator": "Exists", "effect": "NoSchedule"}]
        template = pod | {"metadata": {"labels": labels}}
        spec = {"replicas": self.replicas, "selector": {"matchLabels": labels}, "template": template}
        self.ns.create("Deployment", "llm", spec=spec)
        self.ns.create("Service", "llm", spec={"selector": labels, "ports": [{"port": 8000}]})
        self.until(lambda: self.ns.get("Deployment", "llm")["status"].get("readyReplicas") == self.replicas)
        return {self.kind: {"name": "llm"}}

    def serve(self):
        self.target = self._target() | self.target

    def next_spec(self):
        self.runs.append(f"{self.ns.name}-{len(self.runs)}")
        stages = [
            {"name": name, **_LOADS[name], "workload": {"outputTokens": tokens}} for name, (tokens, _) in PLAN.items()
        ]
        return {
            "targets": [{"name": "llm", "headers": [{"name": "X-Run", "value": self.run}], **self.target}],
            "workload": {"promptTokens": 50},
            "load": {"warmup": "0s", "timeout": "10s", "maxAttempts": 1, "workers": self.workers, "stages": stages},
            "podTemplate": {"spec": self.load_pods | {"containers": [_WORKER, *self.load_pods.get("containers", [])]}},
        }

    def apply(self):
        self.ns.create(KIND, NAME, spec=self.next_spec())
        self.stages_done, self._deadline = 0, self.world.clock() + PATIENCE_S

    def requests(self, stage=None):
        return self.world.witness.requests(self.run, PLAN[stage][0] if stage else None)

    def pods(self, role):
        if role == "server" and self.kind != "vllm":
            return self.ns.find("Pod", "app=llm")
        return self.ns.children(NAME, role)

    def is_finished(self):
        status = self.ns.status(NAME)
        for target in status.get("targets", []):
            self.stages_done = max(self.stages_done, target.get("progress", {}).get("stagesDone", 0))
        return "finishedAt" in status

    def until(self, probe, what="it"):
        """Like support.cluster.until, on a clock that stands while the operator cannot act."""
        deadline = self._deadline or self.world.clock() + PATIENCE_S

        def look():
            assert self.world.clock() < deadline, f"gave up waiting for {what}"
            return probe()

        return until(look, timeout_s=10 * PATIENCE_S, every_s=0.3)

    def _has_reached_milestone(self):
        match self.milestone:
            case "applied":
                return True
            case "load pods":
                return self.pods("coordinator")
            case "preflight":
                return self.requests()
            case "last request":
                return len(self.requests("third")) >= PLAN["third"][1]
        return self.requests(self.milestone)

    def await_moment(self):
        self.until(lambda: self._has_reached_milestone() or self.is_finished(), self.milestone)
        time.sleep(self.delay_s)

    def victim(self, role):
        """A pod in that role that is running, or None if the benchmark ends first."""

        def running():
            return [pod for pod in self.pods(role) if pod["status"]["phase"] == "Running"]

        pods = self.until(lambda: running() or self.is_finished(), f"a {role}")
        return None if pods is True else pods[self.draw.randrange(100) % len(pods)]

    def discard(self):
        with suppress(ApiError):
            self.api.delete(self.ns.body)
