"""What is different about a target since it last passed the gate."""

from latbench.regression.history import Entry, History
from latbench.result.regression import Change


def _between(target: str, before: dict[str, str], after: dict[str, str]) -> list[Change]:
    changes = [
        Change(target=target, field=field, before=before.get(field), after=after.get(field))
        for field in after | before
        # A flag that is missing was not set. Any other field that is missing is merely unknown.
        if before.get(field) != after.get(field) and (field.startswith("--") or field in before.keys() & after.keys())
    ]
    new_image = any(change.field == "image" for change in changes)
    return [change for change in changes if not (new_image and change.field == "imageDigest")]


def changes_of(target: str, entry: Entry, history: History, regressed: bool) -> list[Change]:
    """A small regression can take some runs to show, so for one the search goes back to the last acceptance."""
    later: Entry | None = None
    for old in reversed(history.runs):
        own = [reading for reading in old.readings if reading.target == target]
        if not own or (not old.accepted and any(reading.regressed for reading in own)):
            continue
        changes = _between(target, old.setups.get(target, {}), entry.setups.get(target, {}))
        if changes or not regressed or old.accepted:
            return [change.model_copy(update={"since": later and later.finished_at}) for change in changes]
        later = old
    return []
