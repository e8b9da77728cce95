"""Builds the two CustomResourceDefinitions from the models of their specs and statuses."""

from pydantic import BaseModel

from latbench import __version__
from latbench.kube.api import Object
from latbench.kube.apply import MUTABLE_FIELDS
from latbench.kube.status import BenchmarkStatus
from latbench.latency import HEADLINE_METRICS, LATENCIES
from latbench.spec.benchmark import GROUP, KIND, VERSION, BenchmarkSpec
from latbench.spec.objective import PERCENTILE_VALIDATION
from latbench.spec.schedule import MAX_NAME_LENGTHS, SCHEDULE_KIND, ScheduleSpec
from latbench_operator.generate.schema import RULES, structural_schema
from latbench_operator.schedule.status import ScheduleStatus

_SHOWN_STAGE = ".status['summary','live']"
"""A column shows the first of the two that is there."""


def _column(name: str, path: str, *, wide: bool = False, value_type: str = "string") -> Object:
    """A column of `kubectl get`. A wide one is shown only with `-o wide`."""
    column: Object = {"name": name, "type": value_type, "jsonPath": path}
    if wide:
        column["priority"] = 1
    return column


def _definition(
    kind: str, short_name: str, description: str, spec: Object, status: type[BaseModel], columns: list[Object]
) -> Object:
    plural = f"{kind.lower()}s"
    max_length = MAX_NAME_LENGTHS[kind]
    # Until the operator's first write, this default keeps `helm --wait` from taking the resource for ready.
    status_schema = structural_schema(status) | {"default": {"observedGeneration": -1}}
    name_rule = {
        "rule": f"self.metadata.name.size() <= {max_length}",
        "message": f"use a name of at most {max_length} characters, as it becomes a label",
    }
    schema = {
        "description": description,
        "type": "object",
        "required": ["spec"],
        RULES: [name_rule],
        "properties": {"spec": spec, "status": status_schema},
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [*columns, _column("Age", ".metadata.creationTimestamp", value_type="date")],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {
        "kind": kind,
        "plural": plural,
        "singular": kind.lower(),
        "shortNames": [short_name],
        "categories": ["latbench"],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}", "labels": {"app.kubernetes.io/version": __version__}},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def _is_unchanged(field: str, schema: Object) -> str:
    """In CEL. Targets are compared field by field, so that their prices can change."""
    if field == "targets":
        fixed = [name for name in schema["items"]["properties"] if name != "price"]
        return " && ".join(f"self.targets.map(t, t.?{name}) == oldSelf.targets.map(t, t.?{name})" for name in fixed)
    return f"has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})"


def _immutability_rule(field: str, schema: Object) -> Object:
    return {
        "rule": _is_unchanged(field, schema),
        "message": "only cancel, run, rerun, prices, demand and currency can change; apply the new spec under a new"
        " name, or delete this one first",
        "fieldPath": f".{field}",
    }


def _benchmark() -> Object:
    spec = structural_schema(BenchmarkSpec)
    spec["properties"]["run"]["default"] = 1
    spec["properties"]["run"][RULES] = [
        {"rule": "self >= oldSelf", "message": "run can only rise; leave it out of a manifest that you apply again"}
    ]
    spec[RULES] = spec[RULES] + [
        _immutability_rule(field, schema) for field, schema in spec["properties"].items() if field not in MUTABLE_FIELDS
    ]
    spec[RULES].append(PERCENTILE_VALIDATION)
    columns = [
        _column("Phase", ".status.phase"),
        _column("Progress", ".status.progress"),
        *(_column(f"{LATENCIES[key].label}-P50/95/99", f"{_SHOWN_STAGE}.{key}") for key in HEADLINE_METRICS),
        _column("Tok/s", f"{_SHOWN_STAGE}.outputTokensPerSecond"),
        _column("Req/s", f"{_SHOWN_STAGE}.requestsPerSecond"),
        _column("Errors", f"{_SHOWN_STAGE}.errors"),
        _column("Detail", ".status['detail','verdict.reason']"),  # A status from 0.1.0 has no detail.
        _column("Target", f"{_SHOWN_STAGE}.target", wide=True),
        _column("Stage", f"{_SHOWN_STAGE}.stage", wide=True),
        _column("Message", ".status.message", wide=True),
    ]
    description = "Measures the latency of LLM servers under load, and judges it against objectives."
    return _definition(KIND, "lb", description, spec, BenchmarkStatus, columns)


def _schedule() -> Object:
    columns = [
        _column("Schedule", ".spec.schedule"),
        _column("Zone", ".spec.timeZone", wide=True),
        _column("State", '.status.conditions[?(@.type=="Ready")].reason'),
        _column("Verdict", ".status.lastRun.phase"),
        _column("Regressed", '.status.conditions[?(@.type=="Regressed")].status'),
        _column("Last", ".status.lastRun.finishedAt", value_type="date"),
        _column("Next", ".status.nextScheduleTime"),
        _column("Runs", ".status.historyRuns", value_type="integer"),
        _column("Active", ".status.active", wide=True),
        _column("Message", ".status.message", wide=True),
    ]
    description = "Runs a benchmark on a cron schedule, and fails the run that is slower than the earlier ones."
    spec = structural_schema(ScheduleSpec)
    template = spec["properties"]["template"]
    template[RULES] = [*template.get(RULES, []), PERCENTILE_VALIDATION]
    return _definition(SCHEDULE_KIND, "lbs", description, spec, ScheduleStatus, columns)


def definitions() -> list[Object]:
    return [_benchmark(), _schedule()]
