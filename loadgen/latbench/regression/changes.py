"""What is different about a target since it last passed the gate."""

from typing import Any

from latbench.engines import LAUNCHES
from latbench.regression.conditions import digest
from latbench.regression.history import History, RunRecord
from latbench.result.regression import Change
from latbench.result.run import Setup
from latbench.spec.target import Target

MAX_VARIABLE_CHARACTERS = 80
MAX_GROUP_CHARACTERS = 2500
_METHOD = "measurementMethod"
# Lists which of `env` and `resources` the run knew in full.
_KNOWN_GROUPS = "knownGroups"
# A digest of the fields of the spec that choose the server and its hardware.
_SERVER_CHOICE = "serverChoice"
_NOT_SERVER_CHOICE: Any = {"name": True, "price": True, **{name: {"image", "args", "env"} for name in LAUNCHES}}


def _shortened(value: str) -> str:
    """Cut short, since a history holds it for every run. The digest shows a change in what is cut off."""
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
    if rest:
        kept["(digest of the rest)"] = digest(rest)
    return kept


def recorded_setup(setup: Setup, target: Target | None) -> dict[str, str]:
    """What a history keeps of a target's set-up."""
    fields = {"image", "image_digest", "server_version", "model", "gpu_driver", "instance_type", "latbench_version"}
    recorded = setup.model_dump(include=fields, exclude_none=True) | setup.flags
    if setup.measurement_method:
        recorded[_METHOD] = str(setup.measurement_method)
    if target:
        choice = target.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_SERVER_CHOICE)
        recorded[_SERVER_CHOICE] = digest(choice)
    groups = {"env": setup.env, "resources": setup.resources}
    known = {group: values for group, values in groups.items() if values is not None}
    if known:
        recorded[_KNOWN_GROUPS] = " ".join(known)
    for group, values in known.items():
        recorded |= {f"{group} {name}": value for name, value in _within_budget(values).items()}
    return recorded


def method_of(run: RunRecord, target: str) -> str:
    """The measurement method of the release that made the run."""
    return run.setups.get(target, {}).get(_METHOD, "1")


def spec_names_another_server(target: str, old: RunRecord, new: RunRecord) -> bool:
    """Whether someone edited which server the target is, or which hardware it gets."""
    before, after = (run.setups.get(target, {}).get(_SERVER_CHOICE) for run in (old, new))
    return before is not None and after is not None and before != after


def _is_known(field: str, setup: dict[str, str]) -> bool:
    """A missing flag was not set, and nor was a variable where the run recorded the environment."""
    if field in setup:
        # A run that did not record the environment kept $(NAME) in place of its value.
        return "$(" not in setup[field] or _KNOWN_GROUPS in setup
    return field.startswith("--") or field.partition(" ")[0] in setup.get(_KNOWN_GROUPS, "").split()


def changes_between(target: str, before: dict[str, str], after: dict[str, str]) -> list[Change]:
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


def changes_of(target: str, run: RunRecord, history: History, regressed: bool) -> list[Change]:
    """What changed since the target last passed.

    A small regression can take some runs to show, so for a regression the search goes back to the last acceptance.
    """
    later: RunRecord | None = None
    for old in reversed(history.runs):
        stages = [metrics for metrics in old.stages if metrics.target == target]
        failed_the_gate = any(metrics.regressed for metrics in stages) or any(old.unjudged.get(target, {}).values())
        if not stages or (failed_the_gate and not old.accepted):
            continue
        changes = changes_between(target, old.setups.get(target, {}), run.setups.get(target, {}))
        if changes or not regressed or old.accepted:
            since = later.finished_at if later else None
            return [change.model_copy(update={"since": since}) for change in changes]
        later = old
    return []
