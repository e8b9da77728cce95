"""The spec of a managed server, which is one that the operator starts, measures and removes."""

import math
from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import ConfigDict, Field, model_validator

from latbench.engines import SGLANG_LAUNCH, VLLM_LAUNCH, Launch
from latbench.spec.base import Duration, FreeForm, KeyRef, Model, ObjectName, at_most_one, exactly_one, positive
from latbench.spec.tune import MAX_CANDIDATES, Tune
from latbench.spec.tune_grid import MAX_REPLICAS, Axis, axes_of
from latbench.spec.workload import ModelName

Argument = Annotated[str, Field(max_length=4096)]
_ORIGINAL_KINDS = {
    "from_deployment": "Deployment",
    "from_stateful_set": "StatefulSet",
    "from_leader_worker_set": "LeaderWorkerSet",
    "from_inference_service": "InferenceService",
}


class Workload(NamedTuple):
    """An object that keeps pods running."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class TokenSource(Model):
    """A token, which is kept outside the manifest."""

    secret_key_ref: KeyRef
    """The Secret that holds it."""


class ModelCache(Model):
    """A volume that keeps downloaded models between runs."""

    claim_name: ObjectName
    """A PersistentVolumeClaim. Servers on several nodes need one that is ReadWriteMany."""


class ManagedServer(Model):
    """A server that the operator starts, measures and removes. Every engine takes the same fields."""

    launch: ClassVar[Launch]
    rules = (
        exactly_one("model", *_ORIGINAL_KINDS),
        at_most_one("gpus", "from_leader_worker_set"),
        positive("scheduling_timeout"),
        positive("startup_timeout"),
    )
    model: Annotated[ModelName, Field(pattern="^[^-]")] | None = None
    """The model to serve: a Hugging Face name, or a path in the pod."""
    from_deployment: ObjectName | None = None
    """A Deployment whose current pod template is copied for each run. The copy gets no production traffic.

    The other fields change the copy.
    """
    from_stateful_set: ObjectName | None = None
    """A StatefulSet to copy, as with fromDeployment."""
    from_leader_worker_set: ObjectName | None = None
    """A LeaderWorkerSet to copy. Each replica is one group: a leader, which gets the requests, and its workers."""
    from_inference_service: ObjectName | None = None
    """A KServe InferenceService whose predictor is copied."""
    image: Annotated[str, Field(min_length=1, max_length=512)] | None = None
    """The server's image. Default: the original's, or else the engine's, which the target's field names."""
    gpus: Annotated[int, Field(ge=1, le=64)] | None = None
    """GPUs for each replica. It also sets the tensor parallel size, unless args set a parallel size. Default: 1."""
    gpu_resource: Annotated[str, Field(max_length=253, pattern="^[-a-z0-9.]+/[-A-Za-z0-9_.]+$")] | None = None
    """The extended resource that gpus counts, such as amd.com/gpu or a MIG profile. Default: nvidia.com/gpu."""
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = 1
    """How many servers share the load."""
    args: Annotated[list[Argument], Field(max_length=64)] | None = None
    """More arguments for the engine's `serve` command, such as --quantization=fp8."""
    env: Annotated[list[FreeForm], Field(max_length=64)] | None = None
    """Environment variables, written as in a container."""
    hugging_face_token: TokenSource | None = None
    """The token for a gated or private model."""
    model_cache: ModelCache | None = None
    """Where models are cached. Default: the pod's own disk, so each run downloads the model."""
    node_selector: Annotated[dict[str, str], Field(max_length=16)] | None = None
    """Labels of the GPU nodes to run on. They replace the original's selector, node affinity and GPU type."""
    tolerations: Annotated[list[FreeForm], Field(max_length=16)] | None = None
    """Tolerations, written as in a pod. The taint named after gpuResource is always tolerated."""
    pod_template: FreeForm | None = None
    """A partial pod template that is merged into the server's pods. The container is named vllm or sglang."""
    scheduling_timeout: Duration = Duration("15m")
    """How long to wait for a node, as when a pool scales up from zero. Waiting for another target does not count."""
    startup_timeout: Duration = Duration("30m")
    """How long pulling the image may take. Loading the model may then take as long again."""
    tune: Tune | None = None
    """Searches for the settings with the lowest cost at the objectives. The other fields are the untuned baseline."""

    @property
    def tune_axes(self) -> list[Axis]:
        """The settings that `tune` varies."""
        if not self.tune:
            return []
        return list(axes_of(self.tune, self.launch, self.model, self.gpus, self.replicas, self.args or []))

    @model_validator(mode="after")
    def _check_candidate_count(self) -> Self:
        axes = self.tune_axes
        if (count := math.prod(len(axis.values) for axis in axes)) > MAX_CANDIDATES:
            factors = " x ".join(f"{len(axis.values)} for {axis.name}" for axis in axes if len(axis.values) > 1)
            raise ValueError(
                f"tune has {count:,} candidates ({factors}); the limit is {MAX_CANDIDATES}, so list fewer values."
                " A list in tune.args replaces the tuner's own"
            )
        return self

    @property
    def original(self) -> Workload | None:
        """What the server is a copy of, if anything."""
        named = (Workload(kind, name) for field, kind in _ORIGINAL_KINDS.items() if (name := getattr(self, field)))
        return next(named, None)


class Vllm(ManagedServer):
    model_config = ConfigDict(title="ManagedServer")
    launch = VLLM_LAUNCH


class Sglang(ManagedServer):
    model_config = ConfigDict(title="ManagedServer")
    launch = SGLANG_LAUNCH


def description_of(engine: str, launch: Launch) -> str:
    """Describes the target's field for an engine."""
    return f"{engine} server that the operator starts, measures and removes. In a cluster only. Image: {launch.image}."
