"""The names, labels and owners of everything that the operator makes."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from latbench.kube.api import Object
from latbench.spec.benchmark import GROUP

BENCHMARK = f"{GROUP}/benchmark"
RUN = f"{GROUP}/run"
TARGET = f"{GROUP}/target"
COMPONENT = f"{GROUP}/component"
Component = Literal["coordinator", "worker", "server", "ticket", "link", "measurements", "result", "archiver"]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def name_of(body: Object) -> str:
    return str(body["metadata"]["name"])


def label(body: Object, key: str) -> str:
    return str(body["metadata"].get("labels", {}).get(key, ""))


def parse_time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def reference(body: Object) -> Object:
    return {
        "apiVersion": body["apiVersion"],
        "kind": body["kind"],
        "name": name_of(body),
        "uid": body["metadata"]["uid"],
    }


def run_id(benchmark: Object) -> str:
    """Differs for each run, and for a benchmark made anew under an old name."""
    return digest(benchmark["metadata"]["uid"], benchmark["spec"]["run"])


@dataclass(frozen=True)
class ChildNames:
    """The children of one run for one target, or, with no target, for the run as a whole."""

    benchmark: Object
    target: str = ""

    @property
    def namespace(self) -> str:
        return str(self.benchmark["metadata"]["namespace"])

    def name(self, part: str) -> str:
        """At most 63 characters, as a pod's name is also its host name."""
        unique = digest(run_id(self.benchmark), self.target)
        return "-".join(filter(None, [name_of(self.benchmark)[:20], self.target[:20], unique, part])).replace(".", "-")

    def labels(self, component: Component) -> dict[str, str]:
        labels = {BENCHMARK: name_of(self.benchmark), RUN: run_id(self.benchmark), COMPONENT: component}
        return labels | ({TARGET: self.target} if self.target else {})

    def child(self, kind: str, component: Component, part: str = "", owner: Object | None = None) -> Object:
        metadata = {
            "name": self.name(part or component),
            "namespace": self.namespace,
            "labels": {"app.kubernetes.io/managed-by": "latbench", **self.labels(component)},
            "ownerReferences": [{**reference(owner or self.benchmark), "controller": True}],
        }
        return {"kind": kind, "metadata": metadata}

    def own(self, bodies: list[Object], component: Component) -> list[Object]:
        wanted = self.labels(component).items()
        return [body for body in bodies if wanted <= body["metadata"].get("labels", {}).items()]
