"""Everything that the state machine may know about one target. benchmark/observe.py reads it from the cluster."""

from dataclasses import dataclass, field
from datetime import datetime

from latbench.driver import Measurements
from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel
from latbench.kube.status import TargetStatus
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Target
from latbench_operator.names import ChildNames, Component
from latbench_operator.pods.endpoints import Endpoint
from latbench_operator.pods.original import Original
from latbench_operator.settings import Settings
from latbench_operator.waits import Failure, Wait


@dataclass
class Observation:
    """One target as it stands now. Only the fields that its phase needs are filled in."""

    child_names: ChildNames
    spec: BenchmarkSpec
    target: Target
    settings: Settings
    now: datetime
    status: TargetStatus
    statuses: list[TargetStatus]
    """The statuses of all the benchmark's targets, this one included."""
    pods: list[Object]
    """The pods that the operator has created for the whole benchmark."""
    config_maps: list[Object] = field(default_factory=list)
    """The metadata of the ConfigMaps that the operator has created for the whole benchmark."""
    endpoint: Endpoint | Wait | Failure = field(default_factory=Endpoint)
    """Where the target's requests go, or why that is not known."""
    tuned: Target | None = None
    """A tuned target as the user wrote it. `spec` and `target` are then those of its current trial."""

    # While Queued or Preparing
    locks: list[Object] = field(default_factory=list)
    """The locks and control channels of the whole namespace."""
    servers: list[Object] = field(default_factory=list)
    """The pods of all managed servers in the namespace."""
    original: Original | Wait | Failure | None = None
    """What the managed server is copied from, or why that cannot be read."""

    # From Starting on
    channel_config_map: Object | None = None
    channel: ControlChannel = field(default_factory=ControlChannel)

    # While Running
    nodes: list[Object] = field(default_factory=list)
    """The nodes of the target's ready pods."""
    wanted_replicas: int | None = None
    """How many replicas the workloads behind the target's pods ask for. None if the operator cannot read them all."""

    # While Collecting
    measurements_config_map: Object | None = None
    measurements: Measurements | None = None
    """What the coordinator saved. None if it saved nothing, or if the ConfigMap is already sealed."""
    prometheus_is_behind: bool = False
    """Whether Prometheus has yet to scrape the target after the end of its load."""

    # What went wrong in this pass
    error: Wait | Failure | None = None
    """Why the cluster could not be read, or why the decision could not be applied."""
    refused_creation: Wait | Failure | None = None
    """Why the API server refused an object that the decision creates."""
    just_after_outage: bool = False
    """Whether the API server was unreachable a moment ago, so that what the target waits for may be late too."""

    def own_pods(self, component: Component) -> list[Object]:
        return self.child_names.own(self.pods, component)

    @property
    def own_locks(self) -> list[Object]:
        """The target's lock, or none."""
        return self.child_names.own(self.locks, "ticket")

    @property
    def target_pods(self) -> list[Object]:
        return self.endpoint.pods if isinstance(self.endpoint, Endpoint) else []

    @property
    def last_observed_at(self) -> float:
        """When the previous pass read the pods, in Unix time by the coordinator's clock.

        The status holds the progress report that the pass read just before the pods.
        """
        return self.status.progress.at if self.status.progress else 0

    @property
    def age_s(self) -> float:
        """How long the target has had its phase and reason."""
        return (self.now - self.status.since).total_seconds() if self.status.since else 0
