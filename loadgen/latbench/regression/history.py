"""What is kept of each run, and the file that holds it.

A figure is named by a key such as `ttft.p95` or `throughput`. The part before the dot is its metric.
"""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field, ValidationError

from latbench.errors import BadInput
from latbench.latency import LATENCIES, LatencyMetric
from latbench.redaction import masked_value
from latbench.result.base import Data, Text
from latbench.result.run import Phase
from latbench.spec.benchmark import BenchmarkSpec

MAX_RUNS = 400
Place = tuple[str, str]
"""A target's name and a stage's name."""
_LATENCIES_BY_NAME = {str(metric): row for metric, row in LATENCIES.items()}
Amount = Annotated[float, Field(ge=0, le=1e12)]
# A history repeats the same few flags in every run.
_masked_flag = lru_cache(maxsize=1024)(masked_value)


def metric_of(figure: str) -> str:
    """Embeddings and Rerank have inputRate as their throughput."""
    return "throughput" if figure == "inputRate" else figure.partition(".")[0]


def latency_of(figure: str) -> LatencyMetric | None:
    """None where the figure is not a latency."""
    return _LATENCIES_BY_NAME.get(metric_of(figure))


def with_metric(figure: str, metric: str) -> str:
    """The same percentile of another metric."""
    return metric + figure.removeprefix(metric_of(figure))


def _mask_flags(setup: dict[str, str]) -> dict[str, str]:
    """A stored run may hold a secret under a name that its release did not know for one."""
    return {
        field: _masked_flag(field, value) if field.startswith("--") or field == "arguments" else value
        for field, value in setup.items()
    }


class StageMetrics(Data):
    """The figures of one stage of one target."""

    target: Text
    stage: Text
    comparison_key: Annotated[dict[str, str], Field(alias="like")]
    """The conditions that must be equal for two runs of the stage to be compared."""
    values: dict[str, Amount | None]
    """By figure, as in a Finding. Null where failures hold the percentile."""
    errors: dict[str, Amount] = {}
    """Each figure's standard error within the run, as a share of it; for errorRate, on the arcsine scale."""
    regressed: list[str] = []
    improved: list[str] = []
    dismissed: dict[str, Amount | None] = {}
    """The first value of each figure that regressed, but not in its confirmation run, whose value `values` has."""

    @property
    def place(self) -> Place:
        return self.target, self.stage

    def has_metric(self, metric: str) -> bool:
        return any(metric_of(figure) == metric for figure in self.values)

    def key_of(self, figure: str) -> str | None:
        """The key in `values` that holds the figure. A metric that only repeated another is found under that one."""
        if figure in self.values:
            return figure
        latency = latency_of(figure)
        if not latency or not latency.repeats or self.has_metric(latency.key):
            return None
        stand_in = with_metric(figure, latency.repeats)
        return stand_in if stand_in in self.values else None


class RunRecord(Data):
    """One run. An invalid run has no stages."""

    name: Text
    finished_at: AwareDatetime
    phase: Phase
    reason: Text
    summary: Text = ""
    accepted: bool = False
    """The baseline starts again from this run."""
    setups: dict[Text, Annotated[dict[Text, Text], AfterValidator(_mask_flags)]] = {}
    """By target: the image, version, driver, flags, environment and resources."""
    stages: Annotated[list[StageMetrics], Field(alias="readings")] = []
    unjudged: dict[Text, dict[Text, list[Text]]] = {}
    """By target and stage: the figures that kept the run from passing the gate, as they could not be compared.

    A stage that is not in `stages` is listed too, even if it had no baseline.
    """
    spec: BenchmarkSpec | None = Field(default=None, exclude=True)
    """Known only for a result that a user names as the baseline, and never stored."""

    @property
    def key(self) -> tuple[datetime, str]:
        """What identifies the run."""
        return self.finished_at, self.name

    @property
    def regressed(self) -> bool:
        return not self.accepted and any(metrics.regressed for metrics in self.stages)

    @property
    def can_be_accepted(self) -> bool:
        return bool(self.stages) or any(any(by_stage.values()) for by_stage in self.unjudged.values())

    def unjudged_figures(self, metrics: StageMetrics) -> list[str]:
        return self.unjudged.get(metrics.target, {}).get(metrics.stage, [])

    def may_be_baseline(self, metrics: StageMetrics, figure: str) -> bool:
        """A value that could not be compared may hide a regression, so it counts only once someone accepts it."""
        return self.accepted or figure not in self.unjudged_figures(metrics)


StageHistory = list[tuple[RunRecord, StageMetrics]]
"""One stage of one target in each run that has it, oldest first."""


class History(Data):
    format_version: Literal[1] = 1
    runs: list[RunRecord] = []
    """Oldest first."""

    def merged(self, runs: list[RunRecord]) -> "History":
        """With these runs added. One that is already there stays as it is, and keeps either's acceptance."""
        known: dict[tuple[datetime, str], RunRecord] = {}
        for run in (*self.runs, *runs):
            kept = known.setdefault(run.key, run)
            if run.accepted:
                known[run.key] = kept.model_copy(update={"accepted": True})
        # The sort is stable, so runs that ended in the same second stay in the order of their recording.
        return History(runs=sorted(known.values(), key=lambda run: run.finished_at))

    def accepting(self, name: str) -> "History":
        """With the named run as the new normal."""
        for run in reversed(self.runs):
            if run.name == name and run.can_be_accepted:
                return self.merged([run.model_copy(update={"accepted": True})])
        raise BadInput(f"the history has no valid run named {name}; name the run that regressed")

    def of_stage(self, metrics: StageMetrics) -> StageHistory:
        stage, target = metrics.stage, metrics.target
        return [(run, old) for run in self.runs for old in run.stages if old.stage == stage and old.target == target]

    def with_target_renamed(self, names: list[str]) -> "History":
        """One target is compared with one target whatever their names, as a canary is with production."""
        last = self.last_gated
        if not last or len(names) != 1 or len(last.setups) != 1 or list(last.setups) == names:
            return self
        [name], [old_name] = names, last.setups
        runs = []
        for run in self.runs:
            if old_name in run.setups:
                renamed = {
                    "stages": [old.model_copy(update={"target": name}) for old in run.stages if old.target == old_name],
                    "setups": {name: run.setups[old_name]},
                    "unjudged": {name: run.unjudged.get(old_name, {})},
                }
                run = run.model_copy(update=renamed)
            runs.append(run)
        return History(runs=runs)

    @property
    def last_gated(self) -> RunRecord | None:
        return next((run for run in reversed(self.runs) if run.stages), None)

    def exported(self) -> str:
        """JSON with one run on each line."""
        runs = ",\n".join(run.model_dump_json(exclude_defaults=True) for run in self.runs)
        return f'{{"formatVersion": {self.format_version}, "runs": [\n{runs}\n]}}\n'


def check_format(version: object, source: str) -> None:
    if version != 1:
        raise BadInput(f"{source}: this latbench reads history format 1 only; upgrade it")


def parse_history(document: object, source: str) -> History:
    if not isinstance(document, dict) or "formatVersion" not in document:
        raise BadInput(f"{source}: not a history, as it has no formatVersion; write one with `latbench history export`")
    check_format(document["formatVersion"], source)
    try:
        return History.model_validate(document).merged([])
    except ValidationError as error:
        raise BadInput(f"{source}: not a history ({first_error(error)})") from None


def first_error(error: ValidationError) -> str:
    first = error.errors()[0]
    path = ".".join(map(str, first["loc"]))
    return f"{path}: {first['msg']}" if path else first["msg"]
