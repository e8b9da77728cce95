"""What a step decides, and the helpers that all phases share."""

from dataclasses import dataclass, field

from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel
from latbench.kube.status import TargetPhase
from latbench.result.run import Fault
from latbench_operator.observation import Observation
from latbench_operator.waits import Failure, Reason, Wait

COORDINATOR_DELETED = Failure(Reason.COORDINATOR_LOST, "the coordinator's pod was deleted")
SERVER_DELETED = Failure(Reason.SERVER_LOST, "a server's pod was deleted")


@dataclass(frozen=True)
class Decision:
    """The target's next phase, and the changes to make in the cluster."""

    phase: TargetPhase
    wait: Wait | None = None
    fault: Fault | None = None
    create: list[Object] = field(default_factory=list)
    planned_servers: list[Object] = field(default_factory=list)
    """All of the target's server pods, where some are to be created. They are checked before the first one is."""
    patch: list[Object] = field(default_factory=list)
    """Changes to ConfigMaps. Each has the ConfigMap's name in its metadata."""
    delete: list[Object] = field(default_factory=list)
    channel_patch: ControlChannel | None = None
    seal_measurements: bool = False


def fail(failure: Failure) -> Decision:
    return Decision("Collecting", fault=failure.fault())


def wait_or_fail(phase: TargetPhase, obstacle: Wait | Failure) -> Decision:
    return fail(obstacle) if isinstance(obstacle, Failure) else Decision(phase, obstacle)


def targets_in(observation: Observation, *phases: TargetPhase) -> list[str]:
    return [status.name for status in observation.statuses if status.phase in phases]
