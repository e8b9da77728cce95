"""The schema of charts/latbench-compare's values. Helm 3 would otherwise drop a mistyped field with only a warning."""

import json
from typing import Annotated, Any

from pydantic import Field

from latbench.spec.base import FreeForm, Model, Name
from latbench.spec.benchmark import MOST_TARGETS, BenchmarkSpec
from latbench.spec.target import Price, Target
from latbench.spec.vllm import Vllm

_ANNOTATIONS = {"title", "description", "default", "x-kubernetes-validations"}


class Pool(Vllm):
    price: Price | None = None


class Schedule(Model):
    cron: str = ""
    time_zone: str = "UTC"


class PodMonitor(Model):
    enabled: bool = False
    interval: str = "5s"
    labels: dict[str, str] = {}


class Values(BenchmarkSpec):
    model: str = ""
    vllm: Vllm | None = None
    pools: Annotated[dict[Name, Pool], Field(max_length=MOST_TARGETS)] = {}
    targets: list[Target] = []
    schedule: Schedule | None = None
    pod_monitor: PodMonitor | None = None
    parent_charts_values: FreeForm = Field({}, alias="global")


def _bare(node: Any, is_names: bool = False) -> Any:
    """Without annotations, and with `X or null` as plain X, for which Helm's messages are far clearer."""
    if isinstance(node, list):
        return list(map(_bare, node))
    if not isinstance(node, dict):
        return node
    if node.get("anyOf", [])[1:] == [{"type": "null"}]:
        return _bare(node["anyOf"][0])
    return {k: _bare(v, k == "properties") for k, v in node.items() if is_names or k not in _ANNOTATIONS}


def values_schema() -> str:
    schema = _bare(Values.model_json_schema(by_alias=True))
    schema["properties"]["pools"]["additionalProperties"] = False
    # One line for each part keeps the diffs of this generated file small.
    definitions = ",\n".join(f"  {json.dumps(name)}: {json.dumps(part)}" for name, part in schema.pop("$defs").items())
    return f'{json.dumps(schema)[:-1]}, "$defs": {{\n{definitions}\n}}}}\n'
