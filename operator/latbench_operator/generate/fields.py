"""The reference page on the resources' fields, with one table for each model."""

from collections.abc import Iterator

from pydantic import BaseModel

from latbench.kube.api import Object
from latbench.kube.status import BenchmarkStatus
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.schedule import ScheduleSpec
from latbench_operator.generate.schema import RULES, description, inlined_schema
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
    if node["type"] == "object":
        return "mapping"
    return str(node["type"]) + _range(node.get("minimum"), node.get("maximum"))


def _mappings(node: Object) -> Iterator[Object]:
    """The node and all below it that have named fields."""
    if "properties" in node:
        yield node
    children = [*node.get("properties", {}).values(), *node.get("forms", [])]
    if "items" in node:
        children.append(node["items"])
    for child in children:
        yield from _mappings(child)


def _section(node: Object) -> str:
    lines = [f"## {node['model']}", ""]
    lines += ["| Field | Type | Meaning |", "|---|---|---|"]
    for name, field in node["properties"].items():
        meaning = description(field)
        if name in node.get("required", []):
            meaning = f"Required. {meaning}"
        lines.append(f"| `{name}` | {_type(field)} | {meaning} |")
    if node.get(RULES):
        lines += ["", *(f"- {rule['message']}" for rule in node[RULES])]
    return "\n".join(lines) + "\n"


def fields_page() -> str:
    mappings: dict[str, Object] = {}
    for root in _ROOTS:
        for node in _mappings(inlined_schema(root)):
            mappings.setdefault(node["model"], node)
    return "\n".join([_INTRODUCTION, *map(_section, mappings.values())])
