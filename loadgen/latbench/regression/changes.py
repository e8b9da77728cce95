"""What is different about a target since it last passed the gate."""

from typing import Any

from latbench.regression.conditions import digest
from latbench.regression.history import History, RunRecord
from latbench.result.regression import Change
from latbench.result.run import Setup
from latbench.spec.target import Target

MAX_VARIABLE_CHARACTERS = 80
MAX_GROUP_CHARACTERS = 2500
_METHOD = "measurementMethod"
# Lists the groups of fields, of env and resources, that the run knew in full.
_KNOWN_GROUPS = "knownGroups"
_SERVER_CHOICE = "serverChoice"
_NOT_SERVER_CHOICE: Any = {"name": True, "price": True, "vllm": {"image", "args", "env"}}


def _shortened(value: str) -> str:
    """A history holds each variable once for every run. The digest shows a change in the part that is cut."""
    if len(value) <= MAX_VARIABLE_CHARACTERS:
        return value
    return f"{value[:MAX_VARIABLE_CHARACTERS]}… ({digest(value)})"


def _within_budget(fields: dict[str, str]) -> dict[str, str]:
    """Past the budget, one digest stands for the rest, so that a full history still fits its ConfigMap."""
    kept, rest, characters = {}, {}, 0
    for name, value in fields.items():
        characters += len(name) + len(_shortened(value))
        if characters <= MAX_GROUP_CHARACTERS:
            kept[name] = _shortened(value)
        else:
            rest[name] = value
    return kept | {"(digest of the rest)": digest(rest)} if rest else kept


def recorded_setup(setup: Setup, target: Target | None) -> dict[str, str]:
    """What a history keeps of a target's set-up."""
    named = {"image", "image_digest", "server_version", "model", "gpu_driver", "latbench_version"}
    recorded = setup.model_dump(include=named, exclude_none=True) | setup.flags
    if setup.measurement_method:
        recorded[_METHOD] = str(setup.measurement_method)
    if target:
        choice = target.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_SERVER_CHOICE)
        recorded[_SERVER_CHOICE] = digest(choice)
    groups = {"env": setup.env, "resources": setup.resources}
    known = {group: fields for group, fields in groups.items() if fields is not None}
    if known:
        recorded[_KNOWN_GROUPS] = " ".join(known)
    for group, fields in known.items():
        recorded |= {f"{group} {name}": value for name, value in _within_budget(fields).items()}
    return recorded


def method_of(entry: RunRecord, target: str) -> str:
    """The measurement method of the release that made the run."""
    return entry.setups.get(target, {}).get(_METHOD, "1")


def spec_names_another_server(target: str, old: RunRecord, new: RunRecord) -> bool:
    """Whether someone edited which server the target is, or which hardware it gets."""
    before, after = (entry.setups.get(target, {}).get(_SERVER_CHOICE) for entry in (old, new))
    return before is not None and after is not None and before != after


def _is_known(field: str, setup: dict[str, str]) -> bool:
    """A missing flag was not set, and nor was a variable where the run recorded the environment."""
    if field in setup:
        # A run that did not record the environment kept $(NAME) in place of its value.
        return "$(" not in setup[field] or _KNOWN_GROUPS in setup
    return field.startswith("--") or field.partition(" ")[0] in setup.get(_KNOWN_GROUPS, "").split()


def _between(target: str, before: dict[str, str], after: dict[str, str]) -> list[Change]:
    changes = [
        Change(target=target, field=field, before=before.get(field), after=after.get(field))
        for field in after | before
        if field not in (_METHOD, _KNOWN_GROUPS, _SERVER_CHOICE)
        and before.get(field) != after.get(field)
        and _is_known(field, before)
        and _is_known(field, after)
    ]
    new_image = any(change.field == "image" for change in changes)
    return [change for change in changes if not (new_image and change.field == "imageDigest")]


def changes_of(target: str, entry: RunRecord, history: History, regressed: bool) -> list[Change]:
    """A small regression can take some runs to show, so for one the search goes back to the last acceptance."""
    later: RunRecord | None = None
    for old in reversed(history.runs):
        own = [reading for reading in old.readings if reading.target == target]
        failed_the_gate = any(reading.regressed for reading in own) or any(old.unjudged.get(target, {}).values())
        if not own or (failed_the_gate and not old.accepted):
            continue
        changes = _between(target, old.setups.get(target, {}), entry.setups.get(target, {}))
        if changes or not regressed or old.accepted:
            return [change.model_copy(update={"since": later and later.finished_at}) for change in changes]
        later = old
    return []
