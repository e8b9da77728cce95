"""The field reference: one table for each kind of mapping."""

from collections.abc import Iterator

from pydantic import BaseModel

from latbench.kube.api import Object
from latbench.kube.status import BenchmarkStatus
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.generate.schema import RULES, describe, tree
from latbench_operator.schedule.status import ScheduleStatus

_ROOTS: list[type[BaseModel]] = [BenchmarkSpec, BenchmarkStatus, ScheduleSpec, ScheduleStatus]
_INTRODUCTION = """# Field reference

Generated from the models by `make generate`. `kubectl explain lb.spec --recursive` shows the same fields.
A LatencyBenchmark (`latbench.dev/v1alpha1`) has a [spec](#benchmarkspec) and a [status](#benchmarkstatus).
A LatencyBenchmarkSchedule has its own [spec](#schedulespec) and [status](#schedulestatus).
A duration is written with its unit, such as `300ms` or `1m30s`, and is at most `24h`.
"""


def _range(low: float | None, high: float | None, unit: str = "") -> str:
    return f" ({low or 0:,.10g} to {high:,.10g}{unit})" if high is not None else ""


def _type(node: Object) -> str:
    if "forms" in node:
        return " or ".join(map(_type, node["forms"]))
    if "properties" in node:
        return f"[{node['model']}](#{node['model'].lower()})"
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "items" in node:
        return f"list of {_type(node['items'])}" + _range(node.get("minItems"), node.get("maxItems"), " items")
    if node["type"] == "string" and RULES in node:
        return "duration"
    return {"object": "mapping"}.get(node["type"], str(node["type"])) + _range(node.get("minimum"), node.get("maximum"))


def _mappings(node: Object) -> Iterator[Object]:
    if "properties" in node:
        yield node
    for child in (*node.get("properties", {}).values(), *node.get("forms", []), *filter(None, [node.get("items")])):
        yield from _mappings(child)


def _section(node: Object) -> str:
    rows = [
        f"| `{name}` | {_type(field)} | {'Required. ' * (name in node.get('required', []))}{describe(field)} |"
        for name, field in node["properties"].items()
    ]
    rules = "".join(f"\n- {rule['message']}" for rule in node.get(RULES, []))
    table = "\n".join(["| Field | Type | Meaning |", "|---|---|---|", *rows])
    return f"## {node['model']}\n\n{table}\n{rules}".rstrip() + "\n"


def reference() -> str:
    mappings: Object = {}
    for root in _ROOTS:
        for node in _mappings(tree(root)):
            mappings.setdefault(node["model"], node)
    return "\n".join([_INTRODUCTION, *map(_section, mappings.values())])
