"""The link: the ConfigMap through which the operator and one target's coordinator talk. Each key has one writer."""

import json
from contextlib import suppress
from typing import Self

from pydantic import ValidationError

from latbench.driver import Progress, RunConfig, TargetState
from latbench.kube.api import Object
from latbench.result.base import Data, Text
from latbench.result.run import Setup

COORDINATOR_PORT = 5557


class Downtime(Data):
    """From a container's first crash under load until it was ready after its last, in Unix time."""

    how: Text
    start: float
    end: float | None = None


class Replica(Data):
    uid: str | None = None
    """Absent once it no longer counts as a replica."""
    deaths: int = 0
    downtime: Downtime | None = None


class ControlChannel(Data):
    benchmark: dict[str, str] | None = None
    """Its name and uid."""
    assignment: RunConfig | None = None
    surroundings: TargetState | None = None
    """Its arrival tells the coordinator that every load pod is ready."""
    setup: Setup | None = None
    """The target's pods as the load found them. This and the next two are the operator's own notes."""
    seen: dict[str, Replica] = {}
    """By name, each pod that has served."""
    replicas: int = 0
    """The most replicas that the target's workloads have asked for, less those that were scaled away since."""
    claim: str | None = None
    """Set by the one process that may send the load. The coordinator also writes progress and finished."""
    progress: Progress | None = None
    finished: bool = False

    @classmethod
    def read(cls, config_map: Object) -> Self:
        """A key that does not parse counts as absent."""
        link = cls()
        for key, text in config_map.get("data", {}).items():
            if key in cls.model_fields:
                with suppress(ValidationError):
                    setattr(link, key, getattr(cls.model_validate_json(f'{{"{key}": {text}}}'), key))
        return link

    def content(self) -> Object:
        """The fields that were set, as a ConfigMap's content or a patch to it."""
        return {
            "data": {key: json.dumps(value) for key, value in self.stored().items() if key in self.model_fields_set}
        }
