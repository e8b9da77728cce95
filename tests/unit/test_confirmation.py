"""A regression stands only if a second run repeats it."""

import pytest

from latbench.regression.confirmation import stages_to_confirm
from latbench.regression.gate import gate, history_of
from latbench.regression.packing import pack_history, unpack_history
from latbench.report.formats import FORMATS
from latbench.spec.gate import Gate
from support.nightly import SPEC, Schedule, night, stage


def second(ttft=180, **fields):
    """The keyword that gives a night its confirmation."""
    return {"target": {"confirmation": night(0, ttft=ttft).targets[0].stored() | fields}}


def search(rate, **fields):
    capacity = {"rate": rate, "stage": "steady", "limitedBy": "Server", "message": "m", "probes": 5, "loadSeconds": 9}
    return {"capacity": capacity} | fields


def test_a_regression_that_repeats_fails_and_every_format_has_both_values():
    result = Schedule(12).run(ttft=240, **second(250))
    assert result.verdict.reason == "Regressed"
    assert "in a second run" in result.verdict.reasons[0]
    for name in ("json", "html", "markdown", "junit", "csv"):
        assert "250" in FORMATS[name].render(result), name


def test_a_second_run_with_too_many_errors_does_not_dismiss_the_first():
    confirmation = night(0, ttft=170, failed=200).targets[0].stored()
    schedule = Schedule(12)
    first = night(13, ttft=240, target={"confirmation": confirmation})
    verdict = gate(first, schedule.history, Gate(percentiles=[50])).verdict
    assert verdict.reason == "Unconfirmed" and "200 of 1000 requests failed" in verdict.reasons[0]


def test_a_regression_from_an_accepted_run_stays_red():
    schedule = Schedule(3)
    schedule.history = schedule.history.accepting("night-3")
    assert {schedule.run(ttft=600, **second(600)).verdict.reason for _ in range(6)} == {"Regressed"}


def test_a_freak_passes_with_a_note_and_sets_no_level():
    schedule = Schedule(12)
    result = schedule.run(ttft=240, **second(183))
    assert result.verdict.passed and "did not regress again" in " ".join(result.verdict.notes)
    assert unpack_history(pack_history(schedule.history), "history").runs[-1].stages[0].dismissed["ttft.p95"] == 240
    assert {finding.runs for finding in schedule.run().regression.findings} == {12}


def test_a_freak_that_is_named_as_a_baseline_counts_with_its_second_values():
    baseline = history_of([Schedule(12).run(ttft=240, **second(180))])
    assert gate(night(20, ttft=240), baseline, Gate(), required=True).verdict.reason == "Regressed"


def test_a_slowdown_at_the_limit_is_not_absorbed_by_the_nights_that_it_gets_through():
    schedule = Schedule(10)
    for _ in range(10):
        assert schedule.run(ttft=196, **second(185)).verdict.passed
    assert schedule.run(ttft=196, **second(196)).verdict.reason == "Regressed"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"stages": [], "error": {"reason": "BudgetExhausted", "message": "raise the budget"}}, "raise the budget"),
        ({"stages": [stage(problems=[{"kind": "ClientLate", "effect": "Invalid", "message": "late"}])]}, "late"),
        ({"setup": {"replicas": 1, "gpuProduct": "A100"}}, "its GPU type differed"),
        ({"setup": {"replicas": 1, "gpuProduct": "H100", "image": "rolled:back"}}, "its image differed"),
        ({"stages": [stage(problems=[{"kind": "ServerCrashed", "effect": "Failed", "message": "crash"}])]}, "crash"),
    ],
)
def test_a_second_run_that_cannot_be_compared_is_neither_a_pass_nor_a_baseline(fields, cause):
    schedule = Schedule(12)
    verdict = schedule.run(ttft=240, **second(**fields)).verdict
    assert (verdict.phase, verdict.reason) == ("Error", "Unconfirmed")
    assert "TTFT +33%" in verdict.reasons[0] and cause in verdict.reasons[0]
    assert {each.runs for each in schedule.run().regression.findings if each.figure == "ttft.p95"} == {12}


@pytest.mark.parametrize(("again", "reason"), [(30, "Regressed"), (40, "ObjectivesMet")])
def test_a_search_is_confirmed_by_another_search(again, reason):
    spec = SPEC | {"load": {"search": {}}}
    schedule = Schedule(12, spec=spec, target=search(40))
    first = gate(night(13, spec=spec, target=search(30)), schedule.history, Gate())
    assert stages_to_confirm(first) == {"h100": ["search"]}
    assert schedule.run(spec=spec, target=search(30) | second(**search(again))["target"]).verdict.reason == reason


def test_a_freakish_first_night_gives_way_to_three_that_contradict_it():
    schedule = Schedule()
    schedule.run(ttft=100)
    nights = [schedule.run(**second()) for _ in range(3)] + [schedule.run()]
    assert [result.verdict.passed for result in nights] == [False, False, False, True]
    assert "may have been unusually good" in " ".join(nights[0].verdict.notes)
    assert "A new baseline starts" in " ".join(nights[3].verdict.notes)


@pytest.mark.parametrize(
    ("good_nights", "later"), [(2, {"ttft": 400}), (1, {"ttft": 400, "setup": {"image": "new:1"}}), (1, {"failed": 90})]
)
def test_a_regression_from_two_nights_or_with_a_cause_or_with_errors_stays_red(good_nights, later):
    schedule = Schedule(good_nights)
    assert {schedule.run(**later).verdict.reason for _ in range(6)} == {"Regressed"}


def test_a_stage_is_confirmed_with_all_the_stages_before_it():
    written = [
        {"name": "warm", "rate": 1, "judge": False},
        {"name": "other", "rate": 2},
        {"name": "ramp", "rate": 3, "rampTo": 10},
        {"name": "steady", "rate": 10},
        {"name": "later", "rate": 4},
    ]

    def run(ttft, **spec):
        stages = [stage(each["name"], ttft if each["name"] == "steady" else 180) for each in written[1:]]
        result = schedule.run(spec=SPEC | {"load": {"stages": written}} | spec, target={"stages": stages})
        return stages_to_confirm(result)

    schedule = Schedule()
    assert run(180) == run(180) == {}
    assert run(300) == {"h100": ["warm", "other", "ramp", "steady"]}
    assert run(300, gate={"confirm": False}) == {}
