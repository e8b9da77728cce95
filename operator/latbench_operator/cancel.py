"""Whether a run should stop."""

from latbench.cluster.api import Api, Object
from latbench.cluster.status import BenchmarkStatus
from latbench.spec.benchmark import GROUP, KIND
from latbench_operator.children import label, moment, name_of

SERIES = f"{GROUP}/series"


def cancel_cause(api: Api, benchmark: Object, status: BenchmarkStatus) -> str | None:
    """A benchmark gives way to any with the same series label that was created after it was asked for."""
    if benchmark["spec"].get("cancel"):
        return "spec.cancel was set"
    if not (series := label(benchmark, SERIES)):
        return None
    asked = moment(benchmark["metadata"]["creationTimestamp"]) if status.run == 1 else status.started_at
    for other in api.find(KIND, benchmark["metadata"]["namespace"], f"{SERIES}={series}", metadata_only=True):
        if asked and (moment(other["metadata"]["creationTimestamp"]) or asked) > asked:
            return f"{name_of(other)} has taken its place"
    return None
