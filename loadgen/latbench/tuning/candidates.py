"""The combinations of settings that the tuner chooses from, and the server that each describes."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from latbench.result.tuning import Setting
from latbench.spec.managed import ManagedServer
from latbench.spec.tune_grid import Axis, flag_name

BASELINE = 0
Settings = tuple[str | None, ...]
"""A value for each of the server's `tune_axes`. None is the baseline's own."""
Changes = Sequence[tuple[Axis | Setting, str]]
"""The settings in which a candidate differs from the baseline, with their values."""


def _split_at(flag: str, args: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments that are the flag and its values, and the others."""
    own: list[str] = []
    others: list[str] = []
    is_own = False
    for argument in args:
        if argument.startswith("-") and not argument[1:2].isdecimal():
            is_own = flag_name(argument) == flag
        (own if is_own else others).append(argument)
    return own, others


def baseline_value(server: ManagedServer, axis: Axis) -> str | None:
    """None where the spec does not show it."""
    if axis.kind == "Gpus":
        return str(server.gpus)
    if axis.kind == "Model":
        return server.model
    if axis.kind == "Variable":
        return next((str(each.get("value")) for each in server.env or [] if each.get("name") == axis.name), None)
    if own := _split_at(axis.name, server.args or [])[0]:
        return " ".join(own)[len(axis.name) + 1 :] or "true"
    return "false"


def candidates_of(server: ManagedServer) -> list[Settings]:
    """The baseline comes first."""
    axes = server.tune_axes
    options = [[None if value == baseline_value(server, axis) else value for value in axis.values] for axis in axes]
    return list(dict.fromkeys([(None,) * len(axes), *product(*options)]))


def _flag_arguments(flag: str, value: str) -> list[str]:
    return {"false": [], "true": [flag]}.get(value, [f"{flag}={value}"])


def with_changes(server: ManagedServer, changes: Changes) -> ManagedServer:
    """It has as many GPUs in all as the baseline."""
    fields: dict[str, Any] = {"tune": None}
    args, env = server.args or [], server.env or []
    for setting, value in changes:
        if setting.kind == "Gpus":
            fields |= {"gpus": int(value), "replicas": server.replicas * (server.gpus or 1) // int(value)}
        elif setting.kind == "Model":
            fields["model"] = value
        elif setting.kind == "Flag":
            args = _split_at(setting.name, args)[1] + _flag_arguments(setting.name, value)
        else:
            env = [*(each for each in env if each.get("name") != setting.name), {"name": setting.name, "value": value}]
    return server.model_copy(update=fields | {"args": args or None, "env": env or None})


def describe_changes(changes: Changes) -> str:
    """Such as `gpus=2, --max-num-seqs=256`."""
    return ", ".join(f"{setting.name}={value}" for setting, value in changes) or "baseline"


def _changes(server: ManagedServer, settings: Settings) -> Changes:
    return [(axis, value) for axis, value in zip(server.tune_axes, settings, strict=True) if value]


def with_settings(server: ManagedServer, settings: Settings) -> ManagedServer:
    """The server to start for a candidate."""
    return with_changes(server, _changes(server, settings))


def describe(server: ManagedServer, settings: Settings) -> str:
    """How a candidate differs from the baseline."""
    return describe_changes(_changes(server, settings))
