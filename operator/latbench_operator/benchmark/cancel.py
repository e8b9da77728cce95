"""Whether a run should stop."""

from urllib.parse import quote

from latbench.kube.api import Api, Object
from latbench.kube.status import BenchmarkStatus
from latbench.spec.benchmark import GROUP, KIND
from latbench_operator.names import label, name_of, parse_time

SERIES = f"{GROUP}/series"
# Names a ConfigMap that goes when a chart is uninstalled, which leaves the benchmark for its result.
RELEASE = f"{GROUP}/release"


def cancel_cause(api: Api, benchmark: Object, status: BenchmarkStatus) -> str | None:
    """A benchmark gives way to any with the same series label that was created after it was asked for."""
    if benchmark["spec"].get("cancel"):
        return "spec.cancel was set"
    release = benchmark["metadata"].get("annotations", {}).get(RELEASE)
    if release and status.run == 1 and not api.get("ConfigMap", benchmark["metadata"]["namespace"], quote(release, "")):
        return f"its chart was uninstalled: ConfigMap {release} is gone"
    if not (series := label(benchmark, SERIES)):
        return None
    asked = parse_time(benchmark["metadata"]["creationTimestamp"]) if status.run == 1 else status.started_at
    for other in api.find(KIND, benchmark["metadata"]["namespace"], f"{SERIES}={series}", metadata_only=True):
        if asked and (parse_time(other["metadata"]["creationTimestamp"]) or asked) > asked:
            return f"{name_of(other)} has taken its place"
    return None
