"""What is kept of each run, and the file that holds it."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, ValidationError

from latbench.errors import BadInput
from latbench.result.base import Data, Text
from latbench.result.run import Phase

MOST_RUNS = 400
Amount = Annotated[float, Field(ge=0, le=1e12)]


class Reading(Data):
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


class Entry(Data):
    """One run. An invalid run has no readings."""

    name: Text
    finished_at: AwareDatetime
    phase: Phase
    reason: Text
    summary: Text = ""
    accepted: bool = False
    """The baseline starts again from this run."""
    setups: dict[Text, dict[Text, Text]] = {}
    """By target: the image, version, driver and flags."""
    readings: list[Reading] = []

    @property
    def key(self) -> tuple[datetime, str]:
        """What makes two entries the same run."""
        return self.finished_at, self.name

    @property
    def regressed(self) -> bool:
        return not self.accepted and any(reading.regressed for reading in self.readings)


class History(Data):
    format_version: Literal[1] = 1
    runs: list[Entry] = []
    """Oldest first."""

    def merged(self, entries: list[Entry]) -> "History":
        """With these runs added. One that is already there stays as it is, and keeps either's acceptance."""
        known: dict[tuple[datetime, str], Entry] = {}
        for entry in (*self.runs, *entries):
            kept = known.setdefault(entry.key, entry)
            if entry.accepted:
                known[entry.key] = kept.model_copy(update={"accepted": True})
        # The sort is stable, so runs that ended in the same second stay in the order of their recording.
        return History(runs=sorted(known.values(), key=lambda entry: entry.finished_at))

    def accepting(self, name: str) -> "History":
        """With the named run as the new normal."""
        for entry in reversed(self.runs):
            if entry.name == name and entry.readings:
                return self.merged([entry.model_copy(update={"accepted": True})])
        raise BadInput(f"the history has no valid run named {name}; name the run that regressed")

    @property
    def last_gated(self) -> Entry | None:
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
