"""A verdict's three answers, and what each format says about a stage that failed."""

import csv
import io
from html import unescape

import pytest

from latbench.cli.display import show_result
from latbench.report import answer
from latbench.report.formats import FORMATS
from latbench.report.views import run_view
from latbench.result.run import TargetResult, Totals
from latbench.spec.benchmark import BenchmarkSpec
from latbench.verdict.build import build_result
from latbench.verdict.diagnosis import diagnose
from support import reports


def problem(kind, effect="NotComparable", message="m"):
    return {"kind": kind, "effect": effect, "message": message}


def stage(**fields):
    """Its p95 TTFT is 90.6 of 400 ms, and its p95 E2E 1,628 of 4,000."""
    return reports.stage(0, 10) | fields


def run_of(**fields):
    return reports.run(target={"stages": [stage(**fields)]})


def shown(result, form, capsys):
    if form != "terminal":
        return unescape(FORMATS[form].render(result)).replace("\\", "")
    show_result(result)
    return capsys.readouterr().out


def short(side, mean, planned):
    lengths = {"total": 1, "mean": mean, "plannedMean": planned}
    return {f"{side}Tokens": lengths, "problems": [problem(f"{side.title()}Length")]}


def filling(in_flight):
    timeline = [moment | {"inFlight": in_flight} for moment in stage()["timeline"]]
    return {"timeline": timeline, "problems": [problem("ShortWarmup")]}


@pytest.mark.parametrize(
    ("fields", "cure"),
    [
        (short("output", 20, 100), "workload.outputTokens"),
        (short("prompt", 800, 8000), "workload.promptTokens"),
        ({"cacheHitRate": 0.99}, "workload.sharedPrefix"),
        (filling(2), "load.warmup"),
    ],
)
def test_an_objective_that_missing_work_may_have_decided_is_no_pass(fields, cure):
    result = run_of(**fields)
    assert (result.verdict.phase, result.verdict.reason, result.verdict.valid) == ("Error", "Inconclusive", False)
    assert cure in result.verdict.reasons[0]
    assert answer.headline(run_view(result))[0] == "This run cannot tell whether the objectives hold."
    assert "<error" in FORMATS["junit"].render(result)
    again = build_result("again", BenchmarkSpec.model_validate(result.spec), result.targets)
    assert again.targets == result.targets


@pytest.mark.parametrize("fields", [short("output", 90, 100), short("prompt", 700, 800), filling(9)])
def test_an_objective_with_room_for_the_missing_work_passes_and_says_what_was_missing(fields):
    verdict = run_of(**fields).verdict
    assert verdict.passed
    assert "the objectives were met, but" in verdict.notes[-1]


@pytest.mark.parametrize(("limit_ms", "reason"), [(95, "Inconclusive"), (105, "ObjectivesMet")])
def test_an_objective_that_was_met_by_less_than_the_sampling_error_is_no_pass(limit_ms, reason):
    verdict = run_of(samplingError=0.1, objectives=[stage()["objectives"][0] | {"maxMs": limit_ms}]).verdict
    assert verdict.reason == reason
    assert "set a longer duration" in " ".join(verdict.reasons + verdict.notes)


def test_costs_that_differ_by_less_than_the_sampling_error_tie():
    def tied(**fields):
        return reports.run(targets=4, target={"stages": [stage(**fields)]}).comparison.tied

    assert "pool-d" not in tied(), "its price is 15% above the lowest"
    assert "pool-d" in tied(samplingError=0.2)


def test_the_report_words_the_answer_from_the_figures_and_not_from_the_stored_sentence():
    result = reports.run((15, 20, 25), 3)
    expected = answer.headline(run_view(result))
    assert " ".join(expected) in result.comparison.recommendation
    result.comparison.recommendation = "Another release: other words."
    assert answer.headline(run_view(result)) == expected


def test_more_work_than_asked_for_flatters_nothing():
    verdict = run_of(**short("output", 500, 100)).verdict
    assert (verdict.passed, len(verdict.notes)) == (True, 1)


@pytest.mark.parametrize(
    ("pass_when", "other_rate", "phase"),
    [
        ("AllTargets", 10, "Error"),
        ("AllTargets", 30, "Failed"),
        ("AnyTarget", 10, "Passed"),
        ("AnyTarget", 30, "Error"),
    ],
)
def test_an_inconclusive_target_leaves_the_verdict_open_only_where_it_could_decide_it(pass_when, other_rate, phase):
    stages = {"a": stage(**short("output", 20, 100)), "b": reports.stage(0, other_rate)}
    spec = BenchmarkSpec(targets=[{"name": name, "url": "http://llm"} for name in stages], pass_when=pass_when)
    targets = [TargetResult(name=name, stages=[one]) for name, one in stages.items()]
    assert build_result("c", spec, targets).verdict.phase == phase


def test_any_target_does_not_excuse_a_target_that_could_not_be_measured_and_says_so():
    spec = BenchmarkSpec(targets=[{"name": name, "url": "http://llm"} for name in "ab"], pass_when="AnyTarget")
    lost = TargetResult(name="b", error={"reason": "Unreachable", "message": "refused"})
    result = build_result("c", spec, [TargetResult(name="a", stages=[reports.stage(0, 10)]), lost])
    assert (result.verdict.phase, result.targets[0].passed) == ("Error", True)
    assert "AnyTarget excuses a target that fails, but b could not be measured" in result.verdict.notes[-1]


def all_failed(kind, **fields):
    goals = [goal | {"met": False, "observedMs": None, "enoughSamples": False} for goal in stage()["objectives"]]
    fields = {
        "requests": {"planned": 48, "sent": 17, "succeeded": 0, "failed": 17},
        "errors": [{"kind": kind, "count": 17, "example": "no"}],
        "objectives": goals,
        "stoppedEarly": True,
        "problems": [
            problem("ErrorsRanAway", "Failed", "stopped: 20 of the last 20 requests failed") | {"errorKind": kind}
        ],
    } | fields
    return run_of(**dict.fromkeys(("ttftMs", "ttfoMs", "tpotMs", "itlMs", "e2eMs")), **fields)


@pytest.mark.parametrize(
    ("kind", "cure"),
    [
        ("HTTP 401", "apiKey"),
        ("HTTP 429", "lower the stage's rate"),
        ("HTTP 500", "server's log"),
        ("HTTP 502", "gateway"),
        ("Timeout", "load.timeout"),
        ("Disconnected", "proxy's timeout"),
    ],
)
def test_when_every_request_fails_the_result_says_so_with_one_count_and_a_cure(kind, cure):
    result = all_failed(kind)
    [reason] = result.verdict.reasons
    assert f"every request failed, 17 of 17 ({kind}: no)" in reason
    assert cure in reason
    assert answer.headline(run_view(result))[0] == "Every request to pool-a failed at 10 requests/s."
    page = FORMATS["html"].render(result).partition("<script>")[0]
    assert "of 17, 31 not sent" in page
    assert "rests on" not in page


def test_a_stage_that_ended_in_its_warm_up_claims_no_count_of_failures():
    result = all_failed("ConnectFailed", requests={"planned": 80, "sent": 0, "succeeded": 0, "failed": 0}, errors=[])
    assert list(answer.tiles(run_view(result)))[-1][:2] == ("Measured requests", "none")
    assert "20 of the last 20" in result.verdict.reasons[0]
    assert "crashed or restarted" in result.verdict.reasons[0]
    result.targets[0].totals = Totals(warmup={"requests": 22, "failed": 22})
    result = build_result("again", BenchmarkSpec.model_validate(result.spec), result.targets)
    assert result.verdict.reasons[1] == "pool-a: every request failed once the load began"
    assert answer.headline(run_view(result))[0] == "Every request to pool-a failed at 10 requests/s."


@pytest.mark.parametrize("form", ["terminal", "markdown", "junit"])
def test_requests_that_were_cut_off_do_not_count_against_the_server(form, capsys):
    result = run_of(
        requests={"planned": 36, "sent": 6, "succeeded": 6, "failed": 0, "cutOff": 10},
        objectives=[goal | {"met": False, "observedMs": None} for goal in stage()["objectives"]],
        stoppedEarly=True,
        problems=[problem("Overloaded", "Failed", "stopped")],
    )
    text = shown(result, form, capsys)
    assert "10 cut off, 20 not sent" in text
    assert "90.6 ms until the stage was stopped early" in text
    assert result.verdict.reasons == ["pool-a/rate-10: stopped"]
    assert answer.Tile("p95 TTFT", "90.6", "ms", "within 400 ms, stopped early", "warn") in answer.tiles(
        run_view(result)
    )


def test_an_objective_that_could_not_be_measured_names_the_cause_and_loses_no_comparison():
    goal = {"metric": "tpot", "percentile": 95, "maxMs": 9, "met": False, "samples": 600, "enoughSamples": True}
    unmeasured = stage(objectives=[goal], tpotMs=None, problems=[problem("OnePiece", "Note", "replies came whole")])
    result = reports.run(targets=2, target={"stages": [unmeasured]})
    assert result.verdict.reasons[0].endswith("replies came whole")
    assert result.comparison.undecided == ["pool-a", "pool-b"]


def test_a_passing_run_prints_its_objectives(capsys):
    assert 'rate-10: the objective "p95 TTFT within 400 ms" was met: 90.6 ms' in shown(
        reports.run(), "terminal", capsys
    )


def eventful():
    timeline = [moment | {"replicas": 1 + (at > 30)} for at, moment in enumerate(stage()["timeline"])]
    measured = stage(
        discardedAttempts=[{"start": 0, "problems": [problem("LateReads", "Invalid", "reads were late")]}],
        outputTokens={"total": 100, "mean": 100, "hiddenMean": 90},
        window=stage()["window"] | {"cooldownSeconds": 7},
        timeline=timeline,
        server={"missing": "no pod was sampled"},
    )
    return reports.run(target={"stages": [measured], "setup": {"env": {"MY_FLAG": "1"}}})


@pytest.mark.parametrize("form", ["terminal", "html", "markdown", "junit"])
def test_each_format_says_how_a_stage_was_measured(form, capsys):
    text = shown(eventful(), form, capsys)
    assert "measured 2 times; attempt 1 was discarded: reads were late" in text
    assert "90 of a reply's 100 output tokens were not streamed" in text
    assert "ready replicas changed during the stage: 1 to 2" in text
    assert form == "junit" or "server metrics are missing: no pod was sampled" in text


def test_the_report_and_the_csv_have_the_cool_down_and_the_environment():
    [row] = csv.DictReader(io.StringIO(FORMATS["csv"].render(eventful())))
    assert (row["attempts"], row["window.cooldownSeconds"], row["setup.env"]) == ("2", "7.0", "MY_FLAG=1")
    page = FORMATS["html"].render(eventful())
    assert "cool-down 7" in page
    assert "<dt>Environment</dt><dd>MY_FLAG=1</dd>" in page


def first_stage(result):
    return result.targets[0].stages[0]


def test_the_diagnosis_starts_with_the_objective_that_was_missed():
    sentences = diagnose(first_stage(reports.run((19,))))
    assert sentences[0].startswith("p95 TTFT at 19 requests/s is")
    assert "of the mean is queueing" in sentences[0]
    assert "decoding" not in " ".join(sentences)


def test_a_miss_of_the_slowest_requests_alone_is_put_down_to_the_queue_and_not_to_the_longest_phase():
    measured = reports.stage(0, 15)
    measured["objectives"][0] |= {"maxMs": 110, "met": False}
    [sentence] = diagnose(first_stage(reports.run(target={"stages": [measured]})))
    assert measured["server"]["queueMs"] < measured["server"]["prefillMs"]
    assert "the slowest requests lose time in queueing" in sentence


def test_the_diagnosis_starts_with_the_errors_that_failed_the_stage():
    [sentence] = diagnose(first_stage(reports.run(failed=60)))
    assert sentence.startswith("10.0% of the requests at 10 requests/s failed with HTTP 503")


@pytest.mark.parametrize(("growth_ms_per_s", "behind"), [(5, False), (300, True)])
def test_a_server_that_is_still_filling_does_not_fall_behind(growth_ms_per_s, behind):
    timeline = [
        moment | {"inFlight": 30 + at, "ttftP50Ms": 150 + growth_ms_per_s * at}
        for at, moment in enumerate(stage()["timeline"])
    ]
    sentences = diagnose(first_stage(run_of(timeline=timeline, requestsPerSecond=7)))
    assert ("falls behind" in " ".join(sentences)) == behind
