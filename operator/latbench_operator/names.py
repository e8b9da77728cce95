"""The names, labels and owners of everything that the operator creates, and readers of an object's metadata."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from latbench.kube.api import Object
from latbench.spec.benchmark import GROUP

BENCHMARK = f"{GROUP}/benchmark"
RUN = f"{GROUP}/run"
TARGET = f"{GROUP}/target"
TUNING_TRIAL = f"{GROUP}/tuning-trial"
"""The number of the tuner's trial, or of the repeat, that a child belongs to."""
COMPONENT = f"{GROUP}/component"
SCHEDULE = f"{GROUP}/schedule"
SERIES = f"{GROUP}/series"
"""A benchmark is cancelled when a newer one has the same value of this label."""
RELEASE = f"{GROUP}/release"
"""This annotation names a ConfigMap that is deleted when a chart is uninstalled, which cancels the chart's runs."""
HEARTBEAT = f"{GROUP}/heartbeat"
"""This annotation holds the time at which the operator last renewed a heartbeat."""

Component = Literal[
    "coordinator",
    "worker",
    "server",
    "precheck",
    "heartbeat",
    "ticket",
    "link",
    "measurements",
    "result",
    "archiver",
    "tuning",
    "keeper",
]
"""The values of the component label. A `ticket` is a lock, and a `link` is a control channel."""
OF_ALL_TRIALS = ("heartbeat", "keeper")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def name_of(body: Object) -> str:
    return str(body["metadata"]["name"])


def label(body: Object, key: str) -> str:
    return str(body["metadata"].get("labels", {}).get(key, ""))


def annotation(body: Object, key: str) -> str:
    return str(body["metadata"].get("annotations", {}).get(key, ""))


def owning_target(child: Object) -> tuple[str, str]:
    """The id of the run and the name of the target that a child was created for."""
    return label(child, RUN), label(child, TARGET)


def pass_number(child: Object) -> int:
    """The number of the trial or repeat that a child was created for, or 0."""
    number = label(child, TUNING_TRIAL)
    return int(number) if number.isdecimal() else 0


def created_at(body: Object) -> datetime:
    return datetime.fromisoformat(body["metadata"]["creationTimestamp"])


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
    """Names and labels the children of one target in one run, or, with no target, those of the run as a whole."""

    benchmark: Object
    target: str = ""
    trial: int = 0
    """The number of the tuner's trial or of the repeat. 0 for a target that is neither tuned nor repeated."""

    @property
    def namespace(self) -> str:
        return str(self.benchmark["metadata"]["namespace"])

    @property
    def owning_target(self) -> tuple[str, str]:
        return run_id(self.benchmark), self.target

    def name(self, part: str) -> str:
        """At most 63 characters, as a pod's name is also its host name."""
        trial = [self.trial] if self.trial and not part.startswith(OF_ALL_TRIALS) else []
        unique = digest(run_id(self.benchmark), self.target, *trial)
        parts = [name_of(self.benchmark)[:20], self.target[:20], unique, part]
        return "-".join(filter(None, parts)).replace(".", "-")

    def labels(self, component: Component) -> dict[str, str]:
        labels = {BENCHMARK: name_of(self.benchmark), RUN: run_id(self.benchmark), COMPONENT: component}
        if self.target:
            labels[TARGET] = self.target
        if self.trial and component not in OF_ALL_TRIALS:
            labels[TUNING_TRIAL] = str(self.trial)
        return labels

    def child(self, kind: str, component: Component, part: str = "", owner: Object | None = None) -> Object:
        """A new object with only its kind and metadata. Its name ends in `part`, or else in the component."""
        metadata = {
            "name": self.name(part or component),
            "namespace": self.namespace,
            "labels": {"app.kubernetes.io/managed-by": "latbench", **self.labels(component)},
            "ownerReferences": [{**reference(owner or self.benchmark), "controller": True}],
        }
        return {"kind": kind, "metadata": metadata}

    def own(self, bodies: list[Object], component: Component) -> list[Object]:
        """Those of the objects that are this target's children of this component."""
        wanted = self.labels(component).items()
        return [body for body in bodies if wanted <= body["metadata"].get("labels", {}).items()]
