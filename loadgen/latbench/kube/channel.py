"""The control channel: the ConfigMap through which the operator and one target's coordinator talk.

Each key has one writer. A run carries the keys across an upgrade of the operator, so they never change.
"""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field, ValidationError

from latbench.driver import Progress, RunConfig, TargetState
from latbench.kube.api import Object
from latbench.result.base import Data, Text
from latbench.result.run import Setup

COORDINATOR_PORT = 5557


class Downtime(Data):
    """From a container's first crash under load until it was ready after its last, in Unix time."""

    how: Text
    """How it crashed, such as its exit code."""
    start: float
    end: float | None = None


class Replica(Data):
    """One pod of the target."""

    uid: str | None = None
    """Absent once it no longer counts as a replica."""
    crashes: Annotated[int, Field(alias="deaths")] = 0
    """How often its container has ended."""
    downtime: Downtime | None = None
    has_api: Annotated[bool, Field(exclude_if=bool)] = True
    """False for a worker that only lends its GPUs to the leader of its group. Only that is stored."""


@lru_cache(maxsize=8)
def _run_config(text: str) -> RunConfig:
    """It holds the whole spec and never changes, while the channel is read many times a minute."""
    return RunConfig.model_validate_json(text)


class ControlChannel(Data):
    benchmark: dict[str, str] | None = None
    """The benchmark's name and uid."""
    run_config: Annotated[RunConfig | None, Field(alias="assignment")] = None
    target_state: Annotated[TargetState | None, Field(alias="surroundings")] = None
    """Its arrival tells the coordinator that every load pod is ready."""
    setup: Setup | None = None
    """The target's pods as the load began. Only the operator reads this and the next two."""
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
        channel = cls()
        names_by_key = {field.alias or name: name for name, field in cls.model_fields.items()}
        for key, text in config_map.get("data", {}).items():
            if name := names_by_key.get(key):
                with suppress(ValidationError):
                    if name == "run_config":
                        channel.run_config = _run_config(text).model_copy()
                    else:
                        setattr(channel, name, getattr(cls.model_validate_json(f'{{"{key}": {text}}}'), name))
        return channel

    def content(self) -> Object:
        """The fields that were set, as a ConfigMap's content or a patch to it."""
        values = self.model_dump(mode="json", exclude_none=True, include=self.model_fields_set)
        return {"data": {key: json.dumps(value) for key, value in values.items()}}
