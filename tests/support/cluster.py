"""A namespace of a real API server, for the operator tests and the end-to-end tests."""

import time
import uuid

from latbench.kube.api import API_VERSION
from latbench.kube.storage import read_result
from latbench.spec.benchmark import KIND


def until(probe, timeout_s=90, explain=str, every_s=0.1):
    """Return the first true value that the probe gives."""
    deadline = time.monotonic() + timeout_s
    while not (found := probe()):
        assert time.monotonic() < deadline, f"still false after {timeout_s}s: {explain()}"
        time.sleep(every_s)
    return found


def conditions(status):
    return {condition["type"]: condition for condition in status.get("conditions", [])}


def row_of(plane, ns, name):
    """What `kubectl get lb` prints for a benchmark, with single spaces and without its age."""
    return " ".join(plane.kubectl("get", "lb", name, "-n", ns.name, "--no-headers").split()[:-1])


class Namespace:
    def __init__(self, api, security="restricted"):
        self.api, self.name = api, f"test-{uuid.uuid4().hex[:8]}"
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.body = api.create({"kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})
        self.create("ServiceAccount", "default")

    def create(self, kind, name, labels=None, **fields):
        metadata = {"name": name, "namespace": self.name, "labels": labels or {}}
        return self.api.create({"kind": kind, "metadata": metadata, **fields})

    def get(self, kind, name):
        return self.api.get(kind, self.name, name)

    def find(self, kind, selector=""):
        return self.api.find(kind, self.name, selector)

    def patch(self, kind, name, **change):
        return self.api.patch(kind, self.name, name, change)

    def benchmark(self, name, **spec):
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
        path = f"/apis/{API_VERSION}/namespaces/{self.name}/latencybenchmarks"
        return self.api.call("POST", path, body, {"fieldValidation": "Strict"})

    def status(self, name):
        return self.get(KIND, name)["status"]

    def when(self, name, holds, timeout_s=90):
        """Return the benchmark's status once it is current and satisfies `holds`."""

        def probe():
            benchmark = self.get(KIND, name)
            status = benchmark["status"]
            if status["observedGeneration"] != benchmark["metadata"]["generation"]:
                return None
            assert holds(status) or "finishedAt" not in status, f"it ended first: {status['message']}"
            return holds(status) and status

        return until(probe, timeout_s, lambda: self.status(name))

    def target_when(self, name, index=0, **wanted):
        """Return a target's status once it has these values."""

        def matches(status):
            return any(wanted.items() <= target.items() for target in status["targets"][index : index + 1])

        return self.when(name, matches)["targets"][index]

    def finished(self, name, timeout_s=150):
        return self.when(name, lambda status: conditions(status)["Finished"]["status"] == "True", timeout_s)

    def result(self, name):
        return read_result(self.api, self.get(KIND, name))

    def children(self, name, component, kind="Pod"):
        """Those that are not being deleted. The component may be a comma-separated list."""
        found = self.find(kind, f"latbench.dev/benchmark={name},latbench.dev/component in ({component})")
        return [child for child in found if "deletionTimestamp" not in child["metadata"]]

    def events(self, name):
        return {event["reason"] for event in self.find("Event") if event["involvedObject"]["name"] == name}
