"""The CustomResourceDefinitions."""

from pydantic import BaseModel

from latbench import __version__
from latbench.kube.api import Object
from latbench.kube.apply import MUTABLE
from latbench.kube.status import BenchmarkStatus
from latbench.spec.benchmark import GROUP, KIND, VERSION, BenchmarkSpec
from latbench.spec.objective import PERCENTILE_VALIDATION
from latbench.spec.schedule import LONGEST_NAMES, SCHEDULE_KIND, ScheduleSpec
from latbench_operator.generate.schema import RULES, structural, tree
from latbench_operator.schedule.status import ScheduleStatus


def _column(name: str, path: str, wide: bool = False, kind: str = "string") -> Object:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _definition(
    kind: str, short_name: str, about: str, spec: Object, status: type[BaseModel], columns: list[Object]
) -> Object:
    plural, most_name = f"{kind.lower()}s", LONGEST_NAMES[kind]
    # Until the operator's first write, this default keeps `helm --wait` from taking the resource for ready.
    status_schema = structural(tree(status)) | {"default": {"observedGeneration": -1}}
    name_rule = f"self.metadata.name.size() <= {most_name}"
    schema = {
        "description": about,
        "type": "object",
        "required": ["spec"],
        RULES: [{"rule": name_rule, "message": f"use a name of at most {most_name} characters, as it becomes a label"}],
        "properties": {"spec": spec, "status": status_schema},
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [*columns, _column("Age", ".metadata.creationTimestamp", kind="date")],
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


def _unchanged(field: str) -> Object:
    return {
        "rule": f"has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})",
        "message": "only cancel and run can change; apply the new spec under a new name, or delete this one first",
        "fieldPath": f".{field}",
    }


def _benchmark() -> Object:
    spec = structural(tree(BenchmarkSpec))
    spec["properties"]["run"]["default"] = 1
    spec["properties"]["run"][RULES] = [
        {"rule": "self >= oldSelf", "message": "run can only rise; leave it out of a manifest that you apply again"}
    ]
    spec[RULES] = spec[RULES] + [_unchanged(field) for field in spec["properties"] if field not in MUTABLE]
    spec[RULES].append(PERCENTILE_VALIDATION)
    columns = [
        _column("Phase", ".status.phase"),
        _column("Progress", ".status.progress"),
        _column("TTFT-P50/95/99", ".status.summary.ttft"),
        _column("TPOT-P50/95/99", ".status.summary.tpot"),
        _column("E2E-P50/95/99", ".status.summary.e2e"),
        _column("Tok/s", ".status.summary.outputTokensPerSecond"),
        _column("Req/s", ".status.summary.requestsPerSecond", wide=True),
        _column("Target", ".status.summary.target", wide=True),
        _column("Stage", ".status.summary.stage", wide=True),
        _column("Message", ".status.message", wide=True),
    ]
    about = "Measures the latency of LLM servers under load, and judges it against objectives."
    return _definition(KIND, "lb", about, spec, BenchmarkStatus, columns)


def _schedule() -> Object:
    columns = [
        _column("Schedule", ".spec.schedule"),
        _column("Zone", ".spec.timeZone", wide=True),
        _column("State", '.status.conditions[?(@.type=="Ready")].reason'),
        _column("Verdict", ".status.lastRun.phase"),
        _column("Regressed", '.status.conditions[?(@.type=="Regressed")].status'),
        _column("Last", ".status.lastRun.finishedAt", kind="date"),
        _column("Next", ".status.nextScheduleTime"),
        _column("Runs", ".status.historyRuns", kind="integer"),
        _column("Active", ".status.active", wide=True),
        _column("Message", ".status.message", wide=True),
    ]
    about = "Runs a benchmark on a cron schedule, and fails the run that is slower than the earlier ones."
    spec = structural(tree(ScheduleSpec))
    template = spec["properties"]["template"]
    template[RULES] = [*template.get(RULES, []), PERCENTILE_VALIDATION]
    return _definition(SCHEDULE_KIND, "lbs", about, spec, ScheduleStatus, columns)


def definitions() -> list[Object]:
    return [_benchmark(), _schedule()]
