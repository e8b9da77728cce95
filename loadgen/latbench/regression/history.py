"""What is kept of each run, and the file that holds it."""

from datetime import datetime
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field, ValidationError

from latbench.errors import BadInput
from latbench.redaction import masked_value
from latbench.result.base import Data, Text
from latbench.result.run import Phase
from latbench.spec.benchmark import BenchmarkSpec

MAX_RUNS = 400
Amount = Annotated[float, Field(ge=0, le=1e12)]
# A history repeats the same few flags in every run.
_masked_flag = lru_cache(maxsize=1024)(masked_value)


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
    like: dict[str, str]
    """What must be equal for two readings to be compared."""
    values: dict[str, Amount | None]
    """By figure, as in a Finding. Null where failures hold the percentile."""
    errors: dict[str, Amount] = {}
    """Each figure's standard error within the run, as a share of it; for errorRate, on the arcsine scale."""
    regressed: list[str] = []
    improved: list[str] = []

    @property
    def has_own_ttfo(self) -> bool:
        """TTFO is not stored where it equals TTFT."""
        return any(figure.startswith("ttfo.") for figure in self.values)


class RunRecord(Data):
    """One run. An invalid run has no readings."""

    name: Text
    finished_at: AwareDatetime
    phase: Phase
    reason: Text
    summary: Text = ""
    accepted: bool = False
    """The baseline starts again from this run."""
    setups: dict[Text, Annotated[dict[Text, Text], AfterValidator(_mask_flags)]] = {}
    """By target: the image, version, driver, flags, environment and resources."""
    readings: list[StageMetrics] = []
    unjudged: dict[Text, dict[Text, list[Text]]] = {}
    """By target and stage: the figures that kept the run from passing the gate, as they could not be compared.

    A stage that has no reading is listed too, even if it had no baseline.
    """
    spec: BenchmarkSpec | None = Field(default=None, exclude=True)
    """Known only for a result that a user names as the baseline, and never stored."""

    @property
    def key(self) -> tuple[datetime, str]:
        """What makes two entries the same run."""
        return self.finished_at, self.name

    @property
    def regressed(self) -> bool:
        return not self.accepted and any(reading.regressed for reading in self.readings)

    @property
    def can_be_accepted(self) -> bool:
        return bool(self.readings) or any(any(stages.values()) for stages in self.unjudged.values())

    def left_unjudged(self, reading: StageMetrics, figure: str) -> bool:
        return bool(self.unjudged) and figure in self.unjudged.get(reading.target, {}).get(reading.stage, [])

    def may_be_baseline(self, reading: StageMetrics, figure: str) -> bool:
        """A value that could not be compared may hide a regression, so it counts only once someone accepts it."""
        return self.accepted or not self.left_unjudged(reading, figure)


class History(Data):
    format_version: Literal[1] = 1
    runs: list[RunRecord] = []
    """Oldest first."""

    def merged(self, entries: list[RunRecord]) -> "History":
        """With these runs added. One that is already there stays as it is, and keeps either's acceptance."""
        known: dict[tuple[datetime, str], RunRecord] = {}
        for entry in (*self.runs, *entries):
            kept = known.setdefault(entry.key, entry)
            if entry.accepted:
                known[entry.key] = kept.model_copy(update={"accepted": True})
        # The sort is stable, so runs that ended in the same second stay in the order of their recording.
        return History(runs=sorted(known.values(), key=lambda entry: entry.finished_at))

    def accepting(self, name: str) -> "History":
        """With the named run as the new normal."""
        for entry in reversed(self.runs):
            if entry.name == name and entry.can_be_accepted:
                return self.merged([entry.model_copy(update={"accepted": True})])
        raise BadInput(f"the history has no valid run named {name}; name the run that regressed")

    @property
    def last_gated(self) -> RunRecord | None:
        return next((entry for entry in reversed(self.runs) if entry.readings), None)

    def exported(self) -> str:
        """JSON with one run on each line."""
        runs = ",\n".join(entry.model_dump_json(exclude_defaults=True) for entry in self.runs)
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
        first = error.errors()[0]
        raise BadInput(f"{source}: not a history ({'.'.join(map(str, first['loc']))}: {first['msg']})") from None
