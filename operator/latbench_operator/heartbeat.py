"""Tells a target's managed servers that the operator is still there. manifests/idle_stop.py has their side."""

from latbench.kube.api import Object
from latbench_operator.manifests.idle_stop import HEARTBEAT_KEY
from latbench_operator.names import HEARTBEAT, annotation, parse_time
from latbench_operator.observation import Observation

INTERVAL_S = 60


def is_needed(observation: Observation) -> bool:
    return bool(observation.own_pods("server") or observation.own_pods("keeper"))


def heartbeat_changes(observation: Observation) -> tuple[list[Object], list[Object]]:
    """The ConfigMaps to create, and those to patch."""
    if not is_needed(observation):
        return [], []
    child_names, now = observation.child_names, observation.now
    heartbeat = child_names.child("ConfigMap", "heartbeat")
    heartbeat["data"] = {HEARTBEAT_KEY: now.isoformat()}
    # The operator lists only the metadata of ConfigMaps.
    heartbeat["metadata"]["annotations"] = {HEARTBEAT: now.isoformat()}
    existing = child_names.own(observation.config_maps, "heartbeat")
    if not existing:
        return [heartbeat], []
    renewed_at = parse_time(annotation(existing[0], HEARTBEAT))
    is_fresh = renewed_at and abs((now - renewed_at).total_seconds()) < INTERVAL_S
    return [], [] if is_fresh else [heartbeat]
