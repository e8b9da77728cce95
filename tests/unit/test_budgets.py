"""What latbench writes stays within the budgets of docs/reference/limits.md, whatever was measured."""

import base64
from datetime import UTC, datetime

import pytest

from latbench.analysis.stage import MAX_ERROR_KINDS
from latbench.driver import Measurements, Progress
from latbench.kube.status import BenchmarkStatus, TargetStatus
from latbench.kube.storage import MAX_MEASUREMENT_VALUES, PART_BYTES, pack_measurements, unpack_measurements
from latbench.manifest.reader import parse_spec
from latbench.protocol import reply, tokens
from latbench.regression import packing
from latbench.regression.history import MAX_RUNS
from latbench.report.formats import render_json
from latbench.result.base import MAX_TEXT
from latbench.result.run import MAX_RESULT_BYTES, Fault, TargetResult, Verdict
from latbench.server_metrics.prometheus import MAX_READ_TIME_S
from latbench.server_metrics.scrape import MAX_BODY_BYTES
from latbench.server_metrics.series import MAX_PODS
from latbench.spec.size import json_bytes
from latbench.verdict.build import build_result
from latbench_operator.benchmark.status import MAX_STAGES, finished_status, unfinished_status, with_figures
from support.largest import fullest_capacity, fullest_target, largest_spec
from support.limits import STATED

NOW = datetime(2030, 1, 1, tzinfo=UTC)
RESOURCE = {"metadata": {"generation": 1}, "spec": {}}
STATUS_BYTES = STATED["A benchmark's status"]


@pytest.fixture(scope="module")
def spec():
    return parse_spec(largest_spec())


@pytest.fixture(scope="module")
def fullest(spec):
    return fullest_target(spec.targets[0].name)


@pytest.fixture(scope="module")
def stored(fullest):
    return pack_measurements(Measurements(target=fullest))


def test_the_fullest_measurements_fit_a_config_map_with_all_that_a_verdict_rests_on(fullest, stored):
    [packed] = stored["binaryData"].values()
    assert len(base64.b64decode(packed)) <= STATED["A target's measurements in a cluster, gzipped"]
    target = unpack_measurements(stored).target
    assert sum(problem.kind == "DetailDropped" for problem in target.problems) == 7
    for kept, whole in zip(target.stages, fullest.stages, strict=True):
        assert [part.objectives for part in kept.classes] == [part.objectives for part in whole.classes]
        assert [error.count for error in kept.errors] == [error.count for error in whole.errors]
        assert (kept.ttft_ms, kept.server.replicas) == (whole.ttft_ms, whole.server.replicas)


def test_the_largest_model_of_a_search_is_stored_whole_and_left_out_of_the_status(spec, fullest):
    searched = fullest.model_copy(update={"capacity": fullest_capacity()})
    stored = pack_measurements(Measurements(target=searched))
    [packed] = stored["binaryData"].values()
    assert len(base64.b64decode(packed)) <= STATED["A target's measurements in a cluster, gzipped"]
    assert unpack_measurements(stored).target.capacity == searched.capacity
    result = build_result("huge", spec, [TargetResult(name=spec.targets[0].name, capacity=searched.capacity)])
    [shown] = with_figures(BenchmarkStatus(), result).stored()["targets"]
    assert shown["capacity"]["method"] == "Model" and "model" not in shown["capacity"]


def test_the_largest_result_can_be_read_again(spec, fullest):
    one_target = len(render_json(build_result("huge", spec, [fullest])).encode())
    assert len(spec.targets) * one_target <= STATED["A result given to `report`, `compare` or `history`"]


def test_the_status_of_the_largest_run_keeps_every_target(spec, stored):
    target = unpack_measurements(stored).target
    result = build_result("huge", spec, [target.model_copy(update={"name": one.name}) for one in spec.targets])
    status = with_figures(finished_status(RESOURCE, BenchmarkStatus(), result.verdict, NOW), result)
    assert json_bytes(status.stored()) <= STATUS_BYTES
    assert status.abridged and len(status.targets) == len(spec.targets)


@pytest.mark.parametrize("character", ["x", "<", "😀"])
def test_a_status_fits_its_budget_while_every_target_fails_and_after(spec, fullest, character):
    text = character * MAX_TEXT
    fault = Fault(reason="ServerCrashed", message=text, log=[text[:75]] * 20)
    fields = {"phase": "Collecting", "message": text, "error": fault, "progress": Progress(stage="s" * 70)}
    status = BenchmarkStatus(targets=[TargetStatus(name=one.name, **fields) for one in spec.targets])
    status.cancelled_because = text
    assert json_bytes(unfinished_status(RESOURCE, status, NOW).stored()) <= STATUS_BYTES
    verdict = Verdict(passed=False, valid=False, phase="Error", reason="Any", reasons=[text] * 99, notes=[text] * 99)
    status = finished_status(RESOURCE, status, verdict, NOW)
    assert json_bytes(status.stored()) <= STATUS_BYTES
    targets = [fullest.model_copy(update={"name": one.name, "error": fault, "stages": []}) for one in spec.targets]
    assert json_bytes(with_figures(status, build_result("huge", spec, targets)).stored()) <= STATUS_BYTES


def test_the_other_budgets_are_as_stated():
    assert (
        STATED.items()
        >= {
            "Each ConfigMap of a stored result": PART_BYTES,
            "A result given to `report`, `compare` or `history`": MAX_RESULT_BYTES,
            "Runs in a schedule's history": MAX_RUNS,
            "Stages in a status, over all targets": MAX_STAGES,
            "Kinds of error in a stage": MAX_ERROR_KINDS,
            "Any text in a result": MAX_TEXT,
            "JSON values in those measurements, an object counting as six": MAX_MEASUREMENT_VALUES,
            "A schedule's history, unpacked": packing._MAX_BYTES,
            "An error reply": tokens.MAX_ERROR_BYTES,
            "A reply's headers and framing, between bytes of its body": reply._MAX_HEAD_BYTES,
            "One event of a reply": reply._MAX_EVENT_BYTES,
            "A whole reply": reply._MAX_EVENT_BYTES,
            "Unfinished events and bodies in one worker": reply._MAX_ALL_BUFFERED_BYTES,
            "Reading a target's samples from Prometheus": MAX_READ_TIME_S,
            "An answer to a scrape": MAX_BODY_BYTES,
            "Pods that are scraped": MAX_PODS,
        }.items()
    )
