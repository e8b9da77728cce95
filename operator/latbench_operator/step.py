"""What a decision about one target comes to."""

from dataclasses import dataclass, field

from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel
from latbench.kube.status import TargetPhase
from latbench.result.run import Fault
from latbench_operator.pods.diagnosis import Wait


@dataclass(frozen=True)
class Decision:
    phase: TargetPhase
    wait: Wait | None = None
    fault: Fault | None = None
    create: list[Object] = field(default_factory=list)
    patch: list[Object] = field(default_factory=list)
    """Changes to ConfigMaps, each with its name."""
    delete: list[Object] = field(default_factory=list)
    channel_patch: ControlChannel | None = None
    """A change to the link."""


def fail(wait: Wait) -> Decision:
    return Decision("Collecting", fault=wait.fault())
