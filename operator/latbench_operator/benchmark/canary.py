"""A benchmark whose baseline is a schedule takes what it leaves out from that schedule's template."""

from latbench.errors import BadInput
from latbench.kube.api import Api, Object
from latbench.spec.schedule import SCHEDULE_KIND
from latbench.spec.size import json_bytes
from latbench_operator.names import SCHEDULE, label

# The status holds them, and has a limit of its own.
_MAX_BYTES = 24 << 10
_WITH_LOAD = ("load", "objectives", "maxErrorRate")
"""The objectives decide a search's capacity, and the length of a stage that sets none."""


def inherited_fields(api: Api, benchmark: Object) -> Object | None:
    """Read once, when the run begins, so that an edit of the schedule does not change it."""
    spec = benchmark["spec"]
    name = spec.get("baseline", {}).get("schedule")
    if not name or label(benchmark, SCHEDULE) == name:
        return None
    schedule = api.get(SCHEDULE_KIND, benchmark["metadata"]["namespace"], name)
    template = schedule["spec"]["template"] if schedule else {}
    fields = ["workload", *(() if "load" in spec else _WITH_LOAD)]
    inherited = {field: template[field] for field in fields if field in template and field not in spec}
    if (size := json_bytes(inherited)) > _MAX_BYTES:
        raise BadInput(
            f"baseline.schedule: the {' and '.join(inherited)} of {name} are {size:,} bytes, and a run takes over at"
            f" most {_MAX_BYTES >> 10} KiB; copy them into this spec"
        )
    return inherited or None
