"""Finds what the user named for `show` or `report`: a result file, a benchmark, a schedule or a Helm release."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, echo

from latbench.cli.cluster import checked_name, complete_name
from latbench.errors import BadInput, CannotMeasure
from latbench.reasons import FaultReason

if TYPE_CHECKING:
    from latbench.kube.api import Api, Object

Source = Annotated[
    str,
    Argument(
        metavar="NAME|FILE",
        help="A benchmark (lb/NAME), a schedule (lbs/NAME), a Helm release, or a result.json or its folder.",
        autocompletion=complete_name,
    ),
]
_BENCHMARK_PREFIXES = ("lb", "latencybenchmark", "latencybenchmark.latbench.dev")
_SCHEDULE_PREFIXES = ("lbs", "latencybenchmarkschedule", "latencybenchmarkschedule.latbench.dev")
_MAX_LABEL_CHARACTERS = 63


def is_file(source: str) -> bool:
    prefix, slash, _ = source.partition("/")
    if slash and prefix in _BENCHMARK_PREFIXES + _SCHEDULE_PREFIXES:
        return False
    return bool(slash) or source.endswith(".json") or Path(source).is_file() or Path(source, "result.json").exists()


def _benchmark_of_release(api: "Api", namespace: str, release: str) -> "Object | None":
    """The benchmark of a release of the latbench-compare chart, which names it by a hash of its spec."""
    from latbench.spec.benchmark import GROUP, KIND

    marker = api.get("ConfigMap", namespace, f"latbench-release-{release}")
    name = marker.get("data", {}).get("benchmark") if marker else None
    if not name and len(release) <= _MAX_LABEL_CHARACTERS:
        series = [
            body["metadata"] for body in api.find(KIND, namespace, f"{GROUP}/series={release}", metadata_only=True)
        ]
        name = max(series, key=lambda metadata: metadata["creationTimestamp"])["name"] if series else None
    benchmark = api.get(KIND, namespace, checked_name(name, "a benchmark")) if name else None
    if not benchmark:
        return None
    echo(f"The benchmark of release {release} is {name}.", err=True)
    return benchmark


def find_resource(api: "Api", namespace: str, source: str) -> "Object":
    """The benchmark, the schedule or the Helm release's benchmark that has this name."""
    from latbench.spec.benchmark import KIND
    from latbench.spec.schedule import SCHEDULE_KIND

    prefix, _, name = source.rpartition("/")
    checked_name(name, "a benchmark, a schedule or a folder with a result.json")
    if prefix not in _SCHEDULE_PREFIXES and (benchmark := api.get(KIND, namespace, name)):
        return benchmark
    if prefix not in _BENCHMARK_PREFIXES and (schedule := api.get(SCHEDULE_KIND, namespace, name)):
        return schedule
    if not prefix and (benchmark := _benchmark_of_release(api, namespace, name)):
        return benchmark
    raise BadInput(f"namespace {namespace} has no {source}; `kubectl get latbench -A` lists what there is")


def run_of(api: "Api", schedule: "Object", run_name: str) -> "Object":
    from latbench.spec.benchmark import KIND

    name = schedule["metadata"]["name"]
    if not (run := api.get(KIND, schedule["metadata"]["namespace"], run_name)):
        advice = f"`latbench history show {name}` has the verdicts"
        raise CannotMeasure(FaultReason.DELETED, f"{run_name}, the latest run of {name}, was deleted; {advice}")
    return run


def last_finished_run(api: "Api", schedule: "Object") -> "Object":
    if not (last := schedule.get("status", {}).get("lastRun")):
        raise CannotMeasure(
            FaultReason.NOT_FINISHED, f"schedule {schedule['metadata']['name']} has not finished a run yet"
        )
    return run_of(api, schedule, last["name"])
