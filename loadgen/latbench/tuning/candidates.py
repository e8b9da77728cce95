"""The combinations of settings that the tuner chooses from, and the server that each describes."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from latbench.spec.managed import ManagedServer
from latbench.spec.tune_grid import Axis, flag_name

BASELINE = 0
Settings = tuple[str | None, ...]
"""A value for each of the server's `tune_axes`. None is the baseline's own."""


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


def flag_arguments(flag: str, value: str) -> list[str]:
    return {"false": [], "true": [flag]}.get(value, [f"{flag}={value}"])


def with_settings(server: ManagedServer, settings: Settings) -> ManagedServer:
    """The server to start for a candidate. It has as many GPUs in all as the baseline."""
    changes: dict[str, Any] = {"tune": None}
    args, env = server.args or [], server.env or []
    for axis, value in zip(server.tune_axes, settings, strict=True):
        if value is None:
            continue
        if axis.kind == "Gpus":
            changes |= {"gpus": int(value), "replicas": server.replicas * (server.gpus or 1) // int(value)}
        elif axis.kind == "Model":
            changes["model"] = value
        elif axis.kind == "Flag":
            args = _split_at(axis.name, args)[1] + flag_arguments(axis.name, value)
        else:
            env = [*(each for each in env if each.get("name") != axis.name), {"name": axis.name, "value": value}]
    return server.model_copy(update=changes | {"args": args or None, "env": env or None})


def describe(server: ManagedServer, settings: Settings) -> str:
    """How a candidate differs from the baseline, such as `gpus=2, --max-num-seqs=256`."""
    changes = [f"{axis.name}={value}" for axis, value in zip(server.tune_axes, settings, strict=True) if value]
    return ", ".join(changes) or "baseline"
