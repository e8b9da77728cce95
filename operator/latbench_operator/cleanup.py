"""Removes each child that its target's phase no longer calls for, and all that earlier runs left."""

from datetime import datetime

from latbench.cluster.api import Api, Object
from latbench.cluster.status import BenchmarkStatus
from latbench_operator.children import COMPONENT, RUN, TARGET, label
from latbench_operator.pods import may_run

_COLLECTING = {"ticket", "server", "link", "measurements"}
_KEPT = {"Collecting": _COLLECTING, "Done": {"measurements", "archiver"}}


def _is_wanted(child: Object, run: str | None, status: BenchmarkStatus) -> bool:
    component = label(child, COMPONENT)
    if label(child, RUN) != run:
        return False
    if status.finished_at:
        # Where the result could not be stored, the measurements are all that is left of the run.
        return component == "measurements" and not status.result_config_maps
    phase = next((target.phase for target in status.targets if target.name == label(child, TARGET)), "Done")
    return phase not in _KEPT or component in _KEPT[phase]


def clean_up(api: Api, children: list[Object], run: str | None, status: BenchmarkStatus, now: datetime) -> bool:
    """Returns whether it is through. A ticket is kept until its workers have stopped, so loads never overlap."""
    workers = [child for child in children if child["kind"] == "Pod" and label(child, COMPONENT) == "worker"]
    sending = {(label(pod, RUN), label(pod, TARGET)) for pod in workers if may_run(pod, now)}
    through = True
    for child in children:
        if _is_wanted(child, run, status) or "deletionTimestamp" in child["metadata"]:
            continue
        if label(child, COMPONENT) == "ticket" and (label(child, RUN), label(child, TARGET)) in sending:
            through = False
        else:
            api.delete(child)
    return through
