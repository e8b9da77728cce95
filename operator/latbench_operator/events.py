"""Builds the conditions of a benchmark or a schedule, and emits its Events."""

import logging
from datetime import datetime

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import Condition
from latbench.result.base import clip
from latbench_operator.names import name_of, reference

log = logging.getLogger(__name__)


def conditions(
    resource: Object, states: dict[str, bool | None], reason: str, message: str, now: datetime
) -> list[Condition]:
    """One condition for each type in `states`, where None is Unknown. Its time changes only when its status does."""
    stored = resource.get("status", {}).get("conditions", [])
    transition_times = {(old["type"], old["status"]): old["lastTransitionTime"] for old in stored}
    new_conditions = []
    for condition_type, holds in states.items():
        status = "Unknown" if holds is None else str(holds)
        fields = {
            "type": condition_type,
            "status": status,
            "reason": reason,
            "message": clip(message, 400),
            "observedGeneration": resource["metadata"]["generation"],
            "lastTransitionTime": transition_times.get((condition_type, status), now),
        }
        new_conditions.append(Condition.model_validate(fields))
    return new_conditions


def emit_event(api: Api, resource: Object, reason: str, message: str, now: datetime, warning: bool = False) -> None:
    """Nothing depends on an Event, so a failure to post one is only logged."""
    namespace, name = resource["metadata"]["namespace"], name_of(resource)
    log.info("%s/%s: %s: %s", namespace, name, reason, clip(message))
    event = {
        "kind": "Event",
        "metadata": {"generateName": f"{name}-", "namespace": namespace},
        "involvedObject": reference(resource) | {"namespace": namespace},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": clip(message),
        "source": {"component": "latbench-operator"},
        "firstTimestamp": now.isoformat(),
        "lastTimestamp": now.isoformat(),
        "count": 1,
    }
    try:
        api.create(event)
    except ApiError as error:
        log.warning("%s/%s: cannot post an Event: %s", namespace, name, error)
