"""What must be equal for two runs of a stage to be compared, and which fields of their specs differ."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from latbench.result.run import Setup
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages

SEARCH = "search"
"""Stands for the stage's name where a capacity is compared."""
SPEC_CONDITIONS = frozenset({"workload", "load", "objectives"})
"""The conditions that the spec sets. The others are found on the server."""
_LOAD_FIELDS_WITHOUT_EFFECT = ("stages", "workers", "abortWhen", "maxAttempts", "timingTolerance")
# Stored results spell these out where the manifest did not, and stored histories were hashed without them.
_FORMER_LOAD_DEFAULTS = {"warmup": "10s", "timeout": "2m"}


class StageSettings(NamedTuple):
    """The parts of a spec that decide what one stage sends to one target.

    Defaults are left out, so that a field added by a later release starts no new baseline.
    """

    workload: dict[str, Any]
    stage_workload: dict[str, Any] | None
    extra_body: dict[str, Any] | None
    load: dict[str, Any]
    stage: dict[str, Any]


def judged_stage_names(spec: BenchmarkSpec) -> list[str]:
    if spec.load.replay:
        return ["replay"]
    if spec.load.search:
        return [SEARCH]
    return [str(stage.name) for stage in expand_stages(spec.load) if stage.judge]


def stage_named(spec: BenchmarkSpec, name: str) -> Stage | None:
    return next((stage for stage in expand_stages(spec.load) if stage.name == name), None)


def stage_settings(spec: BenchmarkSpec, target_name: str, stage: Stage | None) -> StageSettings:
    workload = spec.workload.model_dump(mode="json", exclude_defaults=True)
    load = spec.load.model_dump(mode="json", exclude_defaults=True)
    # A file is known by its content, wherever it lies.
    workload["dataset"] = workload.get("dataset", {}).get("verbatim")
    if "sessions" in workload:
        workload["sessions"] = True
    load.get("replay", {}).pop("trace", None)
    load.get("search", {}).pop("recoveryTimeout", None)
    load = {
        field: value
        for field, value in load.items()
        if field not in _LOAD_FIELDS_WITHOUT_EFFECT and value != _FORMER_LOAD_DEFAULTS.get(field)
    }
    extra_body = next((target.extra_body for target in spec.targets if target.name == target_name), None)
    stage_fields = stage.model_dump(mode="json", exclude_defaults=True) if stage else {}
    stage_workload = stage_fields.pop("workload", None)
    return StageSettings(workload, stage_workload, extra_body, load, stage_fields)


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def conditions_of(spec: BenchmarkSpec, target_name: str, stage_name: str, setup: Setup) -> dict[str, str]:
    return conditions_of_stage(spec, target_name, stage_named(spec, stage_name), setup)


def conditions_of_stage(spec: BenchmarkSpec, target_name: str, stage: Stage | None, setup: Setup) -> dict[str, str]:
    """Histories store these, so the same spec must give the same digests in every release."""
    settings = stage_settings(spec, target_name, stage)
    limits = spec.model_dump(mode="json", exclude_defaults=True, include={"objectives", "max_error_rate"})
    conditions = {
        "workload": digest(settings.workload, settings.stage_workload, settings.extra_body, setup.data_digest),
        "load": digest(settings.load, settings.stage),
        "objectives": digest(limits.get("objectives"), limits.get("maxErrorRate")),
        "replicas": setup.replicas,
        "GPU type": setup.gpu_product,
        "GPUs per replica": setup.gpus_per_replica,
        "simulation": setup.simulated,
    }
    return {name: str(value) for name, value in conditions.items() if value}


def _differing_paths(path: str, before: Any, after: Any) -> Iterator[str]:
    if before == after:
        return
    if isinstance(before, dict | None) and isinstance(after, dict | None) and (before or after):
        before, after = before or {}, after or {}
        for field in before | after:
            yield from _differing_paths(f"{path}.{field}", before.get(field), after.get(field))
    elif isinstance(before, list | dict) or isinstance(after, list | dict) or "extraBody" in path:
        yield path
    else:
        old, new = ("the default" if value is None else value for value in (before, after))
        yield f"{path} from {old} to {new}"


def differing_fields(spec: BenchmarkSpec, target_name: str, stage_name: str, baseline: BenchmarkSpec) -> list[str]:
    """Such as: workload.promptTokens from 800 to 4000. A lone target of the baseline may have another name."""
    baseline_target = baseline.targets[0].name if len(baseline.targets) == 1 else target_name
    before = stage_settings(baseline, baseline_target, stage_named(baseline, stage_name))
    after = stage_settings(spec, target_name, stage_named(spec, stage_name))
    paths = {
        "stage": f"load.stages[{stage_name}]",
        "stage_workload": f"load.stages[{stage_name}].workload",
        "extra_body": f"targets[{target_name}].extraBody",
    }
    return [
        difference
        for part, old, new in zip(StageSettings._fields, before, after, strict=True)
        for difference in _differing_paths(paths.get(part, part), old, new)
    ]
