"""Removes each child that its target's phase no longer calls for, and all that earlier runs left."""

from datetime import datetime

from latbench.kube.api import Api, Object
from latbench.kube.status import BenchmarkStatus
from latbench_operator.names import COMPONENT, RUN, TARGET, label, name_of, run_id
from latbench_operator.pods.state import may_run

_COLLECTING = {"ticket", "server", "link", "measurements"}
_KEPT = {"Collecting": _COLLECTING, "Done": {"measurements", "archiver"}}


def _is_result_wanted(part: Object, benchmark: Object | None, status: BenchmarkStatus) -> bool:
    """A result that the benchmark does not own was kept on purpose, or is the garbage collector's to remove."""
    owners = [owner["uid"] for owner in part["metadata"].get("ownerReferences", [])]
    if not benchmark or benchmark["metadata"]["uid"] not in owners:
        return True
    if label(part, RUN) != run_id(benchmark):
        return False
    return not status.result_config_maps or name_of(part) in status.result_config_maps


def _is_wanted(child: Object, benchmark: Object | None, status: BenchmarkStatus) -> bool:
    component = label(child, COMPONENT)
    if component == "result":
        return _is_result_wanted(child, benchmark, status)
    if not benchmark or label(child, RUN) != run_id(benchmark):
        return False
    if status.finished_at:
        # Where the result could not be stored, the measurements are all that is left of the run.
        return component == "measurements" and not status.result_config_maps
    phase = next((target.phase for target in status.targets if target.name == label(child, TARGET)), "Done")
    return phase not in _KEPT or component in _KEPT[phase]


def clean_up(
    api: Api, children: list[Object], benchmark: Object | None, status: BenchmarkStatus, now: datetime
) -> bool:
    """Returns whether it is through. A ticket is kept until its workers have stopped, so loads never overlap."""
    workers = [child for child in children if child["kind"] == "Pod" and label(child, COMPONENT) == "worker"]
    sending = {(label(pod, RUN), label(pod, TARGET)) for pod in workers if may_run(pod, now)}
    through = True
    # Tickets go last, since their deletion wakes the targets that wait.
    for child in sorted(children, key=lambda child: label(child, COMPONENT) == "ticket"):
        if _is_wanted(child, benchmark, status) or "deletionTimestamp" in child["metadata"]:
            continue
        if label(child, COMPONENT) == "ticket" and (label(child, RUN), label(child, TARGET)) in sending:
            through = False
        else:
            api.delete(child)
    return through
