"""Conditions and Events, for a resource of any kind."""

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
    """None is Unknown. A condition keeps its time for as long as it keeps its status."""
    before = {(old["type"], old["status"]): old for old in resource.get("status", {}).get("conditions", [])}
    made = []
    for kind, holds in states.items():
        status = "Unknown" if holds is None else str(holds)
        found = {"type": kind, "status": status, "reason": reason, "message": clip(message, 400)}
        since = before.get((kind, status), {}).get("lastTransitionTime", now)
        stamps = {"observedGeneration": resource["metadata"]["generation"], "lastTransitionTime": since}
        made.append(Condition.model_validate(found | stamps))
    return made


def emit_event(api: Api, resource: Object, reason: str, message: str, now: datetime, warning: bool = False) -> None:
    """An Event is a courtesy: failing to post one holds nothing up."""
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
