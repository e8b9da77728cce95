"""What `show` and `report` take: a result file, a benchmark or a schedule."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from latbench.cli.kube import checked_name, complete_name
from latbench.errors import BadInput, CannotMeasure

if TYPE_CHECKING:
    from latbench.cluster.api import Api, Object

Source = Annotated[
    str,
    Argument(
        metavar="NAME|FILE",
        help="A benchmark or a schedule (lb/NAME or lbs/NAME to say which), or a result.json or its folder.",
        autocompletion=complete_name,
    ),
]
_BENCHMARK = ("lb", "latencybenchmark", "latencybenchmark.latbench.dev")
_SCHEDULE = ("lbs", "latencybenchmarkschedule", "latencybenchmarkschedule.latbench.dev")


def is_file(source: str) -> bool:
    prefix, slash, _ = source.partition("/")
    if slash and prefix in _BENCHMARK + _SCHEDULE:
        return False
    return bool(slash) or source.endswith(".json") or Path(source).is_file() or Path(source, "result.json").exists()


def find(api: "Api", namespace: str, source: str) -> tuple["Object", str | None]:
    """The benchmark; or else the schedule's latest finished run, and the schedule's name."""
    from latbench.spec.benchmark import KIND
    from latbench.spec.schedule import SCHEDULE_KIND

    prefix, _, name = source.rpartition("/")
    checked_name(name, "a benchmark, a schedule or a folder with a result.json")
    if prefix not in _SCHEDULE and (benchmark := api.get(KIND, namespace, name)):
        return benchmark, None
    if prefix in _BENCHMARK or not (schedule := api.get(SCHEDULE_KIND, namespace, name)):
        raise BadInput(f"namespace {namespace} has no {source}; `kubectl get latbench -A` lists what there is")
    if not (last := schedule["status"].get("lastRun")):
        raise CannotMeasure("NotFinished", f"schedule {name} has not finished a run yet")
    if not (run := api.get(KIND, namespace, last["name"])):
        cure = f"`latbench history show {name}` has its verdict"
        raise CannotMeasure("Deleted", f"{last['name']}, the latest run of {name}, was deleted; {cure}")
    return run, name
