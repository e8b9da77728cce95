"""Starts a run that measures only some targets, with an earlier run's measurements of the others."""

import json
from datetime import datetime

from latbench.driver import Measurements
from latbench.errors import BadInput, CannotMeasure
from latbench.kube.api import Api, Object
from latbench.kube.status import RepeatStatus, TargetStatus, spec_in_effect
from latbench.kube.storage import TuningLog, pack_measurements, read_stored_result
from latbench.manifest.reader import parse_spec
from latbench.result.formatting import listed
from latbench.result.run import Result, TargetResult
from latbench.spec.benchmark import KIND, BenchmarkSpec
from latbench_operator.benchmark.tuning import plan_trial
from latbench_operator.names import RELEASE, SCHEDULE, SERIES, ChildNames, annotation, created_at, label, name_of
from latbench_operator.state_machine.statuses import first_status

_MEASURED_UNDER = ("workload", "load", "objectives", "maxErrorRate")


def _earlier_benchmark(api: Api, benchmark: Object, keep_from: str | None) -> Object:
    namespace = benchmark["metadata"]["namespace"]
    if keep_from in (None, name_of(benchmark)) and benchmark["status"].get("run"):
        return benchmark
    if keep_from:
        if found := api.get(KIND, namespace, keep_from):
            return found
        raise BadInput(f"spec.rerun.keepFrom: there is no benchmark {keep_from} in namespace {namespace}")
    series = label(benchmark, SERIES)
    others = api.find(KIND, namespace, f"{SERIES}={series}") if series else []
    if with_results := [other for other in others if other["status"].get("resultConfigMaps")]:
        return max(with_results, key=created_at)
    raise BadInput("spec.rerun: there is no earlier run to keep measurements from; set keepFrom, or remove rerun")


def _earlier_result(api: Api, earlier: Object) -> Result | None:
    """Of the run in its status, which is not the one in its spec once spec.run has been raised."""
    try:
        return read_stored_result(api, earlier | {"spec": {"run": earlier["status"].get("run")}})
    except CannotMeasure as error:
        raise BadInput(f"spec.rerun: {error}; remove rerun") from error


def _conditions(spec: BenchmarkSpec, name: str) -> Object:
    """All that the target's figures depend on."""
    stored = spec.model_dump(mode="json")
    target = next(target for target in stored["targets"] if target["name"] == name)
    return {field: stored[field] for field in _MEASURED_UNDER} | {"target": target | {"price": None}}


def _kept_targets(api: Api, benchmark: Object, spec: BenchmarkSpec) -> list[TargetResult]:
    if not spec.rerun:
        return []
    earlier = _earlier_benchmark(api, benchmark, spec.rerun.keep_from)
    if not (result := _earlier_result(api, earlier)):
        if earlier is benchmark:
            return []
        raise BadInput(f"spec.rerun.keepFrom: {name_of(earlier)} has no result; wait for it, or remove rerun")
    earlier_spec = parse_spec(spec_in_effect(earlier), new=False)
    wanted = {target.name for target in spec.targets} - set(spec.rerun.targets)
    kept = [target for target in result.targets if target.name in wanted and (target.ended or target.error)]
    for target in kept:
        before, after = _conditions(earlier_spec, target.name), _conditions(spec, target.name)
        if differing := [field for field in after if after[field] != before[field]]:
            raise BadInput(
                f"spec.rerun: {name_of(earlier)} measured {target.name} with another {' and '.join(differing)};"
                f" add {target.name} to rerun.targets, or remove rerun"
            )
        origin = f"{name_of(earlier)}, run {earlier['status']['run']}, of {result.finished_at:%Y-%m-%d %H:%M} UTC"
        target.kept_from = target.kept_from or origin
    return kept


def first_statuses(api: Api, benchmark: Object, spec: BenchmarkSpec, now: datetime) -> list[TargetStatus]:
    """A kept target is Done from the start, with sealed measurements. Raises BadInput if they cannot be kept."""
    if spec.baseline_target:
        first_round = {"repeat": RepeatStatus(number=1, kind="Round")}
        return [first_status(target.name, now).model_copy(update=first_round) for target in spec.targets]
    statuses = {
        target.name: first_status(target.name, now, plan_trial(spec, target, TuningLog())) for target in spec.targets
    }
    for target in _kept_targets(api, benchmark, spec):
        config_map = ChildNames(benchmark, target.name).child("ConfigMap", "measurements")
        api.create(config_map | pack_measurements(Measurements(target=target, finished=True)) | {"immutable": True})
        statuses[target.name].phase, statuses[target.name].trial = "Done", None
    return list(statuses.values())


def rerun_advice(benchmark: Object, result: Result) -> list[str]:
    """How to measure again only the targets that had an error, where others had none."""
    names = [target.name for target in result.targets if target.error]
    has_rounds = any(target.rounds for target in result.targets)
    if not 0 < len(names) < len(result.targets) or label(benchmark, SCHEDULE) or has_rounds:
        return []
    run = benchmark["spec"]["run"] + 1
    patch = json.dumps({"spec": {"run": run, "rerun": {"targets": names}}})
    how = f"kubectl patch lb {name_of(benchmark)} -n {benchmark['metadata']['namespace']} --type merge -p '{patch}'"
    if annotation(benchmark, RELEASE):
        how = f"add --set 'rerun.targets={{{','.join(names)}}}' to helm upgrade, and raise run if that is already set"
    return [f"to measure only {listed(names)} again, and keep the other figures: {how}"]
