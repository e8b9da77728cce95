"""One benchmark in a namespace of its own, and the means to disturb it. scenarios.py has the other kinds of run."""

import os
import random
import time
from contextlib import suppress
from pathlib import Path

from chaos.promises import PLAN, fixed_stages, of_stage
from latbench.kube.api import ApiError
from latbench.spec.benchmark import KIND
from latbench_operator.names import TARGET, label
from support.cluster import Namespace, until

NAME = "trial"
_LOADS = {
    "first": {"concurrency": 2, "requests": 4},
    "second": {"rate": 2, "duration": "4s", "arrivals": "Constant"},
    "third": {"rate": 2, "rampTo": 4, "duration": "3s", "arrivals": "Constant"},
}
# So that every lane's workers fit the one node.
_WORKER = {"name": "worker", "resources": {"requests": {"cpu": "40m"}}}
_SERVER = Path(__file__).with_name("server.py").read_text()


class Trial:
    """One target with fixed stages."""

    milestones = ("applied", "load pods", "preflight", "first", "second", "third", "last request")
    """A moment is one of these, and up to two seconds more."""
    names = ("llm",)
    """Of the targets. The first is of the drawn kind, and latbench starts the others."""
    plan, stage_loads = PLAN, _LOADS
    step_ms = 600
    patience_s = 300
    """Far less than the operator's own deadlines. The clock stands while the operator cannot act."""
    findings = frozenset()
    """The true reasons for which it does not pass even without a fault."""

    def __init__(self, world, number, fault):
        self.world, self.number, self.fault, self.api = world, number, fault, world.api
        self.draw = random.Random(f"{world.seed}-{number}")
        self.kind = self.draw.choice(["service", "deployment", "vllm"])
        self.workers = self.draw.choice([1, 1, 2])
        self.replicas = 1
        self.milestone, self.delay_s = self.draw.choice(self.milestones), self.draw.uniform(0, 2)
        self.aim = self.names[0], 0
        """The target whose milestone it is, and the index of its load."""
        self.name, self.uid = NAME, None
        self.server_image = os.environ["E2E_IMAGE"]
        self.target, self.load_pods, self.server_pods = {}, {}, {}
        self.how = ""
        self.causes = set()
        """The reasons that are true. With none, it must pass."""
        self.may_pass = True
        self.may_lack_server_figures = False
        self.missed = False
        """Whether the fault found the run finished, or its pod gone."""
        self.hit = None
        """Which pod of a target was taken away, and when."""
        self.deleted = {}
        """By run, when its benchmark was deleted."""
        self.reconnected_at = 0
        """When a node that was cut off could first learn that the run was over."""
        self.runs = []
        self.stages_done = {}
        """By target, the most that the status has shown."""
        self.finished = {}
        """By uid and spec.run, each last status that was seen."""
        self._deadline = None
        self.ns = Namespace(self.api, security="baseline")
        self.set_up()

    def set_up(self):
        """Draws what else this kind of run varies."""

    @property
    def run(self):
        return self.runs[-1]

    def _server_pod(self):
        variables = {"WITNESS": self.world.witness.address, "STEP_MS": str(self.step_ms)}
        container = {
            "name": "vllm",
            "image": self.server_image,
            "command": ["python", "-c", _SERVER],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "ports": [{"containerPort": 8000}],
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
            "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 20},
        }
        spec = {"containers": [container], "terminationGracePeriodSeconds": 2, **self.server_pods}
        return {"metadata": {"labels": {"role": "server"}}, "spec": spec}

    def managed(self, **fields):
        server = {"model": "simulated", "image": self.server_image, "podTemplate": self._server_pod()}
        return {"vllm": server | fields}

    def _target(self):
        if self.kind == "vllm":
            return self.managed(replicas=self.replicas)
        labels, pod = {"app": "llm"}, self._server_pod()
        pod["spec"].setdefault("tolerations", [{"key": "nvidia.com/gpu", "operator": "Exists"}])
        pod["metadata"]["labels"] |= labels
        spec = {"replicas": self.replicas, "selector": {"matchLabels": labels}, "template": pod}
        self.ns.create("Deployment", "llm", spec=spec)
        self.ns.create("Service", "llm", spec={"selector": labels, "ports": [{"port": 8000}]})
        self.until(lambda: self.ns.get("Deployment", "llm")["status"].get("readyReplicas") == self.replicas)
        return {self.kind: {"name": "llm"}}

    def serve(self):
        self.target = self._target() | self.target

    def spec(self):
        stages = [
            {"name": name, **self.stage_loads[name], "workload": {"outputTokens": tokens}}
            for name, (tokens, _) in self.plan.items()
        ]
        targets = [
            {"name": name, "headers": [{"name": "X-Run", "value": f"{self.run}/{name}"}]}
            | (self.managed() if index and self.is_managed(name) else self.target)
            for index, name in enumerate(self.names)
        ]
        load = {"warmup": "0s", "timeout": "10s", "maxAttempts": 1, "workers": self.workers, "stages": stages}
        return {
            "targets": targets,
            "workload": {"promptTokens": 50},
            # A busy machine must not hide how a trial ends.
            "load": load | {"timingTolerance": {"absolute": "2s", "relative": 0.5}},
            "podTemplate": {"spec": self.load_pods | {"containers": [_WORKER, *self.load_pods.get("containers", [])]}},
        }

    def next_spec(self):
        self.runs.append(f"{self.ns.name}-{len(self.runs)}")
        return self.spec()

    def start_clock(self):
        self.stages_done, self._deadline = {}, self.world.clock() + self.patience_s

    def apply(self):
        self.uid = self.ns.create(KIND, self.name, spec=self.next_spec())["metadata"]["uid"]
        self.start_clock()

    def loads(self, target):
        return self.world.witness.loads(self.run, target)

    def sent(self, run):
        return sorted(
            (request for name in self.names for load in self.world.witness.loads(run, name) for request in load),
            key=lambda request: request.at,
        )

    def requests(self, stage=None):
        """Of the load that the fault is aimed at."""
        target, index = self.aim
        load = next(iter(self.loads(target)[index:]), [])
        return of_stage(load, stage) if stage else load

    def true_reasons(self):
        return self.causes | self.findings

    def loads_asked_for(self, target, result):
        return 1

    def measured_load(self, target):
        """The load whose stages the result should hold."""
        return next(reversed(self.loads(target)), [])

    def broken_by(self, result):
        """The promises that only this kind of run makes."""
        for target in result.targets:
            yield from fixed_stages(self, target, self.measured_load(target.name))

    def is_managed(self, target):
        return self.kind == "vllm" or target != self.names[0]

    def pods(self, role):
        """Of the target that the fault is aimed at."""
        target, _ = self.aim
        if role == "server" and not self.is_managed(target):
            return self.ns.find("Pod", "app=llm")
        return [pod for pod in self.ns.children(self.name, role) if label(pod, TARGET) in (target, "")]

    def is_finished(self):
        benchmark = self.world.watched.get(self.uid)
        if not benchmark or "finishedAt" in benchmark["status"]:
            benchmark = self.ns.get(KIND, self.name)
        status = benchmark["status"]
        if status.get("run") != benchmark["spec"]["run"]:
            return False
        for target in status.get("targets", []):
            done = target.get("progress", {}).get("stagesDone", 0)
            self.stages_done[target["name"]] = max(self.stages_done.get(target["name"], 0), done)
        if "finishedAt" in status:
            self.finished[benchmark["metadata"]["uid"], status["run"]] = status
        return "finishedAt" in status

    def until(self, probe, what="it"):
        """Like support.cluster.until, on a clock that stands while the operator cannot act."""
        deadline = self._deadline or self.world.clock() + self.patience_s

        def look():
            found = probe()
            assert found or self.world.clock() < deadline, f"gave up waiting for {what}"
            return found

        return until(look, timeout_s=10 * self.patience_s, every_s=0.3)

    def has_reached_milestone(self):
        match self.milestone:
            case "applied":
                return True
            case "load pods":
                return len(self.loads(self.aim[0])) >= self.aim[1] and self.pods("coordinator")
            case "preflight":
                return self.requests()
            case "last request":
                last = next(reversed(self.plan))
                return len(self.requests(last)) >= self.plan[last][1]
        return self.requests(self.milestone)

    def await_moment(self):
        self.until(lambda: self.has_reached_milestone() or self.is_finished(), self.milestone)
        time.sleep(self.delay_s)
        self.missed = self.is_finished()

    def running(self, role):
        return [pod for pod in self.pods(role) if pod["status"]["phase"] == "Running"]

    def victim(self, role):
        """A pod in that role that is running, or None if the benchmark ends first."""
        pods = self.until(lambda: self.running(role) or self.is_finished(), f"a {role}")
        self.missed |= pods is True
        return None if pods is True else pods[self.draw.randrange(100) % len(pods)]

    def discard(self):
        with suppress(ApiError):
            self.api.delete(self.ns.body)
