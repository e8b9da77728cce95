import pytest

from latbench.regression.band import student_quantile
from latbench.regression.gate import gate, history_of
from latbench.spec.gate import Gate
from support.nightly import SPEC, Schedule, latency, night

OTHER_SERVER = SPEC | {"targets": [{"name": "h100", "url": "http://127.0.0.1:2"}]}
INVALID = {"passed": False, "valid": False, "phase": "Error", "reason": "InvalidMeasurement"}


def outcomes(result):
    return {finding.figure: finding.outcome for finding in result.regression.findings}


def test_a_slowdown_fails_the_run_and_names_the_change():
    result = Schedule(20).run(Gate(percentiles=[95]), ttft=221, setup={"image": "vllm/vllm-openai:v0.36.0"})
    assert (result.verdict.passed, result.verdict.phase, result.verdict.reason) == (False, "Failed", "Regressed")
    assert result.verdict.reasons == ["p95 TTFT +23% (180 to 221 ms) on h100/steady; image v0.35.0 to v0.36.0"]


def test_flags_drivers_and_digests_are_named():
    before = {"args": ["m", "--max-num-seqs=64", "--enforce-eager"], "gpuDriver": "550", "imageDigest": "sha256:aa"}
    after = {"args": ["m", "--max-num-seqs", "8", "--dtype", "half"], "gpuDriver": "570", "imageDigest": "sha256:bb"}
    [reason] = Schedule(3, setup=before).run(ttft=300, setup=after).verdict.reasons
    assert reason.endswith(
        "; image digest aa to bb, GPU driver 550 to 570, --max-num-seqs 64 to 8, --dtype half added, "
        "--enforce-eager removed"
    )


def test_a_change_that_showed_late_is_named_with_its_date():
    schedule, setup = Schedule(20), {"image": "vllm/vllm-openai:v0.36.0"}
    assert schedule.run(ttft=186, setup=setup).verdict.passed
    assert schedule.run(ttft=200, setup=setup).verdict.reasons[0].endswith("v0.35.0 to v0.36.0 (since 2030-01-22)")


def test_a_changed_variable_is_named_in_place_of_an_earlier_harmless_edit():
    before = {"args": ["--port=1"], "env": {"SLOW": "1", "OLD": "x"}, "resources": {"limits.cpu": "4"}}
    schedule = Schedule(3, setup=before)
    assert schedule.run(setup=before | {"args": ["--port=2"]}).verdict.passed
    after = {"args": ["--port=2"], "env": {"SLOW": "2"}, "resources": {"limits.cpu": "1"}}
    [reason] = schedule.run(ttft=300, setup=after).verdict.reasons
    assert reason.endswith("; env SLOW 1 to 2, resources limits.cpu 4 to 1, env OLD x removed")


def test_what_a_baseline_did_not_record_is_not_blamed():
    schedule = Schedule(3, setup={"args": ["--port=$(PORT)"]})
    setup = {"args": ["--port=80"], "env": {"PORT": "80"}, "resources": {"limits.cpu": "1"}, "measurementMethod": 2}
    result = schedule.run(ttft=300, setup=setup)
    assert (result.verdict.reason, result.regression.changes) == ("Regressed", [])


def test_a_change_at_the_end_of_a_long_variable_is_seen():
    schedule = Schedule(1, setup={"env": {"OPTIONS": "x" * 500 + "1"}})
    [change] = schedule.run(setup={"env": {"OPTIONS": "x" * 500 + "2"}}).regression.changes
    assert len(change.after) < 100


def test_a_change_in_a_huge_environment_is_seen_and_the_history_stays_small():
    env = {f"VARIABLE_{number}": "x" * 200 for number in range(128)}
    schedule = Schedule(1, setup={"env": env})
    assert len(schedule.history.exported()) < 5000
    assert len(schedule.run(setup={"env": env | {"VARIABLE_127": "y"}}).regression.changes) == 1


def test_a_change_below_min_change_passes_however_quiet_the_history():
    assert Schedule(20).run(ttft=187).regression.outcome == "Unchanged"
    assert Schedule(20).run(Gate(min_change=0.3), ttft=221).verdict.passed


def test_a_regression_stays_red_until_it_is_fixed():
    schedule = Schedule(20)
    assert not any(schedule.run(ttft=ttft).verdict.passed for ttft in [200] * 30 + [187])
    assert schedule.run(ttft=181).verdict.passed


def test_an_accepted_regression_is_the_new_normal_and_keeps_the_known_noise():
    schedule = Schedule(20)
    red = schedule.run(ttft=221)
    schedule.history = schedule.history.accepting(red.name)
    result = schedule.run(ttft=222)
    assert result.regression.outcome == "Unchanged"
    assert {finding.method for finding in result.regression.findings} == {"History"}
    assert not schedule.run(ttft=245).verdict.passed


def test_a_lasting_improvement_is_reported_and_losing_it_is_a_regression():
    schedule = Schedule(20)
    results = [schedule.run(ttft=120) for _ in range(4)]
    assert [result.regression.outcome for result in results] == ["Improved"] * 3 + ["Unchanged"]
    assert results[0].verdict.passed
    assert "TTFT -33%" in results[0].verdict.notes[0]
    assert schedule.run(ttft=180).verdict.reason == "Regressed"


def test_one_lucky_night_does_not_move_the_baseline():
    schedule = Schedule(20)
    schedule.run(ttft=120)
    assert schedule.run(ttft=180).regression.outcome == "Unchanged"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"setup": {"gpuProduct": "L4"}, "spec": OTHER_SERVER}, "the GPU type changed (GPU type from H100 to L4)"),
        ({"setup": {"dataDigest": "other"}}, "the workload changed"),
        ({"spec": SPEC | {"workload": {"promptTokens": 4000}}}, "the workload changed"),
        ({"spec": SPEC | {"load": {"stages": [{"name": "steady", "rate": 20}]}}}, "the load changed"),
        (
            {"name": "other", "spec": SPEC | {"load": {"stages": [{"name": "other", "rate": 1}]}}},
            "there is no earlier valid run",
        ),
    ],
)
def test_unlike_runs_start_a_new_baseline_and_say_so(change, said):
    schedule = Schedule(3)
    result = schedule.run(ttft=400, **change)
    assert (result.verdict.passed, result.regression.outcome) == (True, "NotCompared")
    assert said in result.verdict.notes[0]
    assert schedule.run(ttft=400, **change).regression.outcome == "Unchanged"
    assert schedule.run(ttft=400).verdict.reason == "Regressed"


def test_spelling_out_a_default_or_adding_workers_keeps_the_baseline():
    spec = SPEC | {"workload": {"api": "Chat"}, "load": SPEC["load"] | {"workers": 3, "warmup": "10s"}}
    assert Schedule(3).run(ttft=400, spec=spec).verdict.reason == "Regressed"


def test_new_objectives_restart_only_goodput():
    result = Schedule(3).run(ttft=400, spec=SPEC | {"objectives": [{"metric": "ttft", "max": "2s"}]})
    assert result.verdict.reason == "Regressed"
    assert "goodput" not in outcomes(result)
    assert "the objectives changed: steady (goodput)" in result.verdict.notes[0]


@pytest.mark.parametrize(
    "spoilt",
    [
        {"verdict": INVALID},
        {"verdict": {"passed": False, "phase": "Cancelled", "reason": "Cancelled"}},
    ],
)
def test_spoilt_runs_are_neither_gated_nor_added(spoilt):
    schedule = Schedule(2)
    result = schedule.run(ttft=900, **spoilt)
    assert result.verdict.reason != "Regressed"
    assert "neither compared nor added to the baseline" in result.verdict.notes[0]
    assert {finding.runs for finding in schedule.run().regression.findings} == {2}


def test_a_missed_objective_stays_the_leading_reason():
    missed = {"passed": False, "phase": "Failed", "reason": "ObjectiveMissed", "reasons": ["too slow"]}
    verdict = Schedule(2).run(ttft=2000, verdict=missed).verdict
    assert (verdict.reason, verdict.reasons[0], len(verdict.reasons)) == ("ObjectiveMissed", "too slow", 2)


def test_timeouts_never_look_like_a_speed_up():
    # The slowest fifth timed out, so the p95 of what is left is the old p76.
    result = Schedule(20).run(ttft=151, failed=200)
    assert [outcomes(result)[figure] for figure in ("ttft.p95", "errorRate", "goodput")] == ["Regressed"] * 3
    assert "Improved" not in [outcomes(result)[figure] for figure in ("ttft.p95", "ttft.p99")]
    assert result.verdict.reasons[0].startswith("error rate (0% to 20%)")


def test_a_server_that_answers_nothing_has_regressed():
    assert set(outcomes(Schedule(2).run(failed=1000)).values()) == {"Regressed"}


def test_a_stray_failure_is_no_regression():
    assert Schedule(20).run(failed=2).verdict.passed


def test_a_percentile_without_enough_requests_is_not_gated():
    gated = outcomes(Schedule(2, planned=100).run(planned=100))
    assert ("ttft.p95" in gated, "ttft.p99" in gated) == (True, False)


def test_little_history_takes_a_wider_margin_and_says_so():
    result = Schedule(3).run(ttft=200)
    assert result.verdict.passed
    assert "too little history" in result.verdict.notes[0]
    assert not Schedule(10).run(ttft=200).verdict.passed


def test_wide_intervals_widen_the_margin_of_a_short_history():
    def vague(p95):
        figures = latency(p95)
        figures["curve"] = [at | {"low": at["value"] * 0.8, "high": at["value"] * 1.25} for at in figures["curve"]]
        return figures

    assert Schedule(1, ttftMs=vague(180)).run(ttftMs=vague(240)).verdict.passed
    assert not Schedule(1).run(ttftMs=vague(240)).verdict.passed


def test_a_search_is_gated_by_its_capacity_alone():
    def found(rate, limit="Server"):
        capacity = {"rate": rate, "limitedBy": limit, "tolerance": 0.05, "message": "m", "probes": 5, "loadSeconds": 9}
        return {"capacity": capacity}

    schedule = Schedule(12, target=found(40))
    assert outcomes(schedule.run(target=found(38))) == {"capacity": "Unchanged"}
    for lower_bound in (found(20, "Client"), found(20, "Budget"), found(None, "Budget"), found(20, "Interrupted")):
        assert schedule.run(target=lower_bound).verdict.reason == "NothingCompared"
    assert outcomes(schedule.run(target=found(30))) == {"capacity": "Regressed"}
    assert outcomes(schedule.run(target=found(None, "LowestLoad"))) == {"capacity": "Regressed"}


def test_a_lone_target_is_compared_whatever_its_name():
    canary = night(2, ttft=300, target={"name": "canary"})
    assert gate(canary, history_of([night(1)]), Gate()).verdict.reason == "Regressed"


def test_a_required_comparison_that_compared_nothing_cannot_pass():
    verdict = gate(night(2, setup={"replicas": 2}), history_of([night(1)]), Gate(), required=True).verdict
    assert (verdict.phase, verdict.reason) == ("Error", "NothingCompared")
    assert "the replicas changed" in verdict.reasons[0]


def test_gating_again_replaces_the_earlier_comparison():
    red = gate(night(3, ttft=300), history_of([night(1)]), Gate())
    verdict = gate(red, history_of([night(2, ttft=300)]), Gate()).verdict
    assert (verdict.passed, verdict.reasons, len(verdict.notes)) == (True, [], 1)


@pytest.mark.parametrize(
    ("tail", "freedom", "table"), [(0.001, 8, 4.501), (0.0005, 10, 4.587), (0.001, 18, 3.610), (0.0005, 60, 3.460)]
)
def test_the_t_quantile_matches_the_table(tail, freedom, table):
    assert student_quantile(tail, freedom) == pytest.approx(table, rel=0.02)


def test_a_fix_that_brings_most_figures_back_is_green_though_one_has_a_slightly_slow_night():
    schedule = Schedule(20)
    assert not schedule.run(ttft=200, tpotMs=latency(14), e2eMs=latency(1700)).verdict.passed
    assert schedule.run(ttft=187).verdict.passed


@pytest.mark.parametrize(("setup", "learnt"), [({}, True), ({"gpuDriver": "570"}, False)])
def test_a_lone_red_night_counts_as_noise_only_if_nothing_was_changed_to_end_it(setup, learnt):
    def band_after(ttft):
        schedule = Schedule()
        for number in range(15):
            schedule.run(ttft=180 * (1 + 0.01 * (number % 5 - 2)))
        assert not schedule.run(ttft=ttft, setup=setup).verdict.passed
        schedule.run()
        finding = schedule.run().regression.findings[0]
        return finding.baseline, finding.high

    (level, high), (same_level, usual_high) = band_after(195), band_after(900)
    assert (level, high > usual_high * 1.01) == (same_level, learnt)
