"""Baselines that latbench 0.1.0 measured raise no false alarm, and hide no regression."""

import json
from pathlib import Path

import pytest

from latbench.regression.conditions import conditions_of
from latbench.regression.files import read_history, read_result
from latbench.regression.gate import gate, history_of
from latbench.regression.history import RunRecord
from latbench.result.run import MEASUREMENT_METHOD, Setup
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate
from latbench.verdict.ranking import compare_targets
from support.nightly import SPEC, Schedule, latency, night

FIXTURES = Path(__file__).parents[1] / "fixtures/0.1.0"
NEW = {"measurementMethod": MEASUREMENT_METHOD}
EVERY_METRIC = {"ttft", "tpot", "e2e", "throughput", "goodput"}


def note(kind):
    return {"problems": [{"kind": kind, "effect": "Note", "message": "m"}]}


def with_load(stage, **load):
    return {"spec": SPEC | {"load": {"stages": [{"name": "steady", **stage}], **load}}}


def unjudged_metrics(result):
    return {figure.partition(".")[0] for each in result.regression.unjudged or [] for figure in each.figures}


def test_the_stored_schedules_manifest_has_the_conditions_of_its_stored_history():
    objects = json.loads((FIXTURES / "objects.json").read_text())
    [template] = [body["spec"]["template"] for body in objects if "template" in body.get("spec", {})]
    setup = read_result(FIXTURES / "results/nightly-now-2c8f5d91.json").targets[0].setup
    stored = read_history([FIXTURES / "history.json"]).runs[0].stages[0].comparison_key
    assert conditions_of(BenchmarkSpec.model_validate(template), "prod", "single", setup) == stored


# The digests are those that latbench 0.1.0 gave.
@pytest.mark.parametrize(
    ("load", "stage", "digest"),
    [
        ({}, "concurrency-4", "54d4fd078e"),
        ({"stages": [{"rate": 5}]}, "rate-5", "18a05c6cc8"),
        ({"stages": [{"rate": 5, "duration": "30s"}], "warmup": "1m", "timeout": "10m"}, "rate-5", "1296d4e979"),
        ({"search": {}}, "search", "23921b9abf"),
        ({"search": {"recoveryTimeout": "1m"}}, "search", "23921b9abf"),
        ({"search": {"allowOtherTraffic": True, "by": "Concurrency"}}, "search", "fb30dcb04c"),
        ({"replay": {"trace": {"path": "a.csv"}, "speed": 2}}, "replay", "4a2eaf7347"),
    ],
)
def test_a_manifest_keeps_its_conditions_with_or_without_former_defaults_and_later_fields(load, stage, digest):
    for extra in ({}, {"warmup": "10s", "timeout": "2m"}, {"maxAttempts": 1, "timingTolerance": {"absolute": "5ms"}}):
        spec = BenchmarkSpec.model_validate({"targets": SPEC["targets"], "load": extra | load})
        assert conditions_of(spec, "h100", stage, Setup()) == {
            "workload": "925b4a6ac3",
            "load": digest,
            "objectives": "6d9695b0f6",
        }


@pytest.mark.parametrize(("name", "reason"), [("2c8f5d91", "ObjectivesMet"), ("daeb3a4f", "Regressed")])
def test_the_stored_history_judges_a_run_of_this_release(name, reason):
    result = read_result(FIXTURES / f"results/nightly-now-{name}.json")
    result.name, result.targets[0].setup.measurement_method = "tonight", MEASUREMENT_METHOD
    judged = gate(result, read_history([FIXTURES / "history.json"]), Gate(), required=True)
    assert (judged.verdict.reason, len(judged.regression.findings)) == (reason, 7)


@pytest.mark.parametrize(
    ("both", "new", "moved"),
    [
        ({}, {}, set()),
        ({"e2eMs": latency(25_000)}, {}, EVERY_METRIC),
        ({"e2eMs": latency(5000)}, {}, EVERY_METRIC),
        ({"e2eMs": latency(5000)} | with_load({"rate": 10, "duration": "100s"}, warmup="1m"), {}, set()),
        (
            {"e2eMs": latency(25_000)} | with_load({"rate": 10, "duration": "100s"}, warmup="0s"),
            {},
            set(),
        ),
        ({"planned": 100}, {}, {"throughput", "goodput"}),
        (with_load({"rate": 10}), {}, EVERY_METRIC),
        ({"spec": SPEC | {"workload": {"conversation": {"turns": 3, "thinkTime": "5s"}}}}, {}, EVERY_METRIC),
        ({}, {"outputTokens": {"total": 9, "mean": 100, "hiddenMean": 90}}, {"tpot", "throughput"}),
        ({}, note("EmptyEvents"), {"ttft", "tpot", "e2e", "goodput"}),
        ({}, note("ThinkingAsText") | {"ttfoMs": latency(1400)}, {"ttfo"}),
        ({}, note("NoAnswer"), {"ttfo"}),
        (
            {},
            {"failed": 250, "errors": [{"kind": "CutShort", "count": 250, "example": ""}]},
            {*EVERY_METRIC, "errorRate"},
        ),
    ],
)
def test_only_figures_that_the_method_cannot_have_moved_are_compared(both, new, moved):
    result = Schedule(2, **both).run(setup=NEW, **both, **new)
    assert unjudged_metrics(result) == moved
    assert result.verdict.phase == ("Error" if moved else "Passed")


@pytest.mark.parametrize(("replicas", "moved"), [(1, set()), (2, EVERY_METRIC), (None, EVERY_METRIC)])
def test_conversations_are_compared_only_where_every_turn_reaches_the_same_pod(replicas, moved):
    spec = with_load({"rate": 10, "duration": "100s"}, warmup="0s")["spec"] | {
        "workload": {"conversation": {"turns": 2}}
    }
    setup = {"replicas": replicas}
    assert unjudged_metrics(Schedule(2, spec=spec, setup=setup).run(spec=spec, setup=setup | NEW)) == moved


def test_a_capacity_that_the_former_search_found_is_no_baseline():
    def found(rate):
        capacity = {"limitedBy": "Server", "tolerance": 0.05, "message": "m", "probes": 5, "loadSeconds": 9}
        return {"spec": SPEC | {"load": {"search": {}}}, "target": {"capacity": capacity | {"rate": rate}}}

    result = Schedule(25, **found(42)).run(setup=NEW, **found(38))
    assert (result.verdict.phase, unjudged_metrics(result)) == ("Error", {"capacity"})
    assert "capacity -10%" in result.verdict.reasons[-1].lower()


def test_a_comparison_says_when_its_targets_were_measured_by_different_methods():
    result = read_result(FIXTURES / "results/gpus-bc93daa3.json")
    result.targets[1].setup.measurement_method = MEASUREMENT_METHOD
    for target in result.targets:
        target.capacity.limited_by = "Cap"  # The stored searches ended with Client, which gets no rank.
    comparison = compare_targets(BenchmarkSpec.model_validate(result.spec | {"demand": None}), result.targets)
    assert "latbench's measurement method: 1 (a100); 2 (h100)" in comparison.differences


def test_a_server_that_slows_down_across_the_upgrade_has_regressed_however_long_its_replies_now_are():
    assert Schedule(2).run(setup=NEW, e2eMs=latency(25_000)).verdict.reason == "Regressed"


@pytest.mark.parametrize("nights", [3, 25])
def test_a_moved_figure_starts_no_baseline_until_it_is_accepted(nights):
    long_replies = {"e2eMs": latency(25_000)}
    schedule = Schedule(nights, **long_replies)
    for _ in range(4):
        result = schedule.run(setup=NEW, ttft=300, **long_replies)
        assert result.verdict.reason == "ComparisonIncomplete"
    [cause, cure] = result.verdict.reasons
    assert ("measured these figures differently" in cause, "latbench history accept" in cure) == (True, True)
    assert "TTFT +67%" in cure
    schedule.history = schedule.history.accepting(result.name)
    assert schedule.run(setup=NEW, ttft=300, **long_replies).verdict.passed
    assert schedule.run(setup=NEW, ttft=500, **long_replies).verdict.reason == "Regressed"


def test_among_baselines_of_both_methods_a_moved_figure_rests_on_this_methods_alone():
    long_replies = {"e2eMs": latency(25_000)}
    history = history_of([night(1, **long_replies), night(2, setup=NEW, ttft=300, **long_replies)])
    result = gate(night(3, setup=NEW, ttft=300, **long_replies), history, Gate(), required=True)
    assert result.regression.outcome == "Unchanged"


def test_conditions_that_change_with_the_release_hide_no_slowdown():
    result = Schedule(2).run(setup=NEW | {"dataDigest": "other"}, ttft=400)
    assert (result.verdict.passed, "worse than it was before" in result.verdict.reasons[0]) == (False, True)


def test_a_secret_that_an_earlier_release_stored_is_masked():
    run = {"name": "n", "finishedAt": "2030-01-01T00:00:00Z", "phase": "Passed", "reason": "Measured"}
    setups = RunRecord.model_validate(run | {"setups": {"a": {"--passwd": "hunter22", "--port": "80"}}}).setups
    assert setups == {"a": {"--passwd": "***", "--port": "80"}}
