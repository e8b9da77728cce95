import re
from html import unescape

import pytest

from latbench.cli.display import show_result
from latbench.manifest.reader import read_manifest
from latbench.regression.gate import gate, history_of
from latbench.regression.history import History
from latbench.report import answer, charts, setup
from latbench.report.html import fold, render
from latbench.report.markdown import render_markdown
from latbench.report.timeline import MAX_POINTS, timelines
from latbench.report.trend import trends
from latbench.report.views import run_view
from latbench.result.stage import Problem
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import Gate
from support import reports
from support.nightly import Schedule, night


def claim(result):
    return unescape(re.search("<h1>(.*)</h1>", render(result))[1])


def sections(html):
    return set(re.findall('<section id="(.*?)"', html))


def searched(**capacity):
    found = {"limitedBy": "Server", "message": "found", "probes": 3, "loadSeconds": 200} | capacity
    return reports.run((5, 15, 25), target={"capacity": found})


@pytest.mark.parametrize(
    ("make", "sentence"),
    [
        (reports.run, "pool-a meets the objectives at 10 requests/s."),
        (lambda: reports.run((10, 25, 30)), "pool-a misses the objectives at 25 requests/s."),
        (lambda: reports.run(failed=60), "pool-a fails at 10 requests/s."),
        (lambda: reports.run(cancelled=True), "The run was cancelled, so there is no verdict."),
        (reports.unreachable, "Nothing could be measured."),
        (lambda: searched(rate=15, stage="rate-15"), "pool-a serves up to 15 requests/s within the objectives."),
        (
            lambda: searched(rate=15, stage="rate-15", limitedBy="Cap"),
            "pool-a serves at least 15 requests/s within the objectives.",
        ),
        (lambda: searched(limitedBy="LowestLoad"), "No load was found at which pool-a meets the objectives."),
        (lambda: reports.nights(30)[0], "This run is worse than its baseline."),
        (
            lambda: reports.run((15, 20, 25), 3),
            "pool-c is the cheapest that meets the objectives at 150 requests/s, judged by the loads tested.",
        ),
    ],
)
def test_the_report_opens_with_the_answer(make, sentence):
    assert claim(make()) == sentence


def test_an_invalid_run_shows_no_key_figures_and_no_percentiles():
    stage = reports.stage(0, 10) | {"valid": False, "problems": [{"kind": "Late", "effect": "Invalid", "message": "x"}]}
    result = reports.run(target={"stages": [stage]})
    run = run_view(result)
    assert claim(result) == "These numbers cannot be trusted."
    assert (list(answer.tiles(run)), charts.percentile_charts(run.key_stages), answer.diagnosis(run)) == ([], [], [])


def test_a_priced_target_that_failed_leads_with_the_stage_that_failed():
    result = reports.run((10, 25), 2)
    result.targets.pop()
    result.verdict = reports.run((10, 25)).verdict
    assert answer.headline(run_view(result)) == (
        "pool-a misses the objectives at 25 requests/s.",
        "It passes at 10 requests/s.",
    )


def test_a_cancelled_comparison_shows_no_winners_figures():
    assert list(answer.tiles(run_view(reports.run(targets=2, cancelled=True)))) == []


def test_a_doubt_stands_before_the_first_section():
    result = reports.run()
    result.targets[0].stages[0].problems = [Problem(kind="Other", effect="NotComparable", message="others sent too")]
    assert "pool-a/rate-10: others sent too" in render(result).partition("<section")[0]


def test_lines_of_one_kind_do_not_push_another_out_of_sight():
    lines = [f"pool-{letter}: p95 TTFT is {number} ms" for number, letter in enumerate("abcdef")] + ["pool-g: crashed"]
    assert fold(lines, 4) == ([lines[0], lines[-1]], lines[1:-1])


def test_only_simulated_targets_are_labelled_so():
    result = reports.run(targets=2)
    assert "The figures here say nothing about any GPU" in render(result)
    result.targets[0].setup.simulated = False
    assert "The figures of pool-b say nothing about any GPU" in render(result)
    result.targets[1].setup.simulated = False
    assert '<p class="banner">' not in render(result)


def test_a_section_appears_only_where_the_run_has_its_data():
    always = {"setup", "definitions", "manifest"}
    assert sections(render(reports.unreachable())) == always
    assert sections(render(night(1))) == always | {"stages", "percentiles"}
    assert sections(render(*reports.nights(30))) == always | {"stages", "percentiles", "trend", "baseline"}
    compared = {"ranking", "load", "stages", "time", "percentiles", "timeline"}
    assert sections(render(reports.run((5, 10), 2))) == always | compared


def test_the_load_chart_marks_the_objective_the_capacity_and_the_failures():
    chart = charts.load_charts(run_view(searched(rate=15, stage="rate-15")))[0]
    assert chart["limits"] == [(None, 400)]
    assert [(x, look) for x, _, look, _ in chart["series"][0]["dots"]] == [
        (5, "passed"),
        (15, "capacity"),
        (20, "failed"),
    ]


def test_a_latency_is_shown_as_its_objective_saw_it():
    stage = reports.run().targets[0].stages[0]
    stage.objectives[0].observed_ms = None
    assert charts.percentile_ms(stage, "ttft", 95) is None
    assert charts.percentile_ms(stage, "tpot", 95) == stage.tpot_ms.p95


def test_a_curve_ends_where_its_samples_do():
    points = charts.percentile_charts(run_view(reports.run((2,))).key_stages)[0]["series"][0]["points"]
    assert points[-1][0] == 99, "120 requests hold no p99.5"


def test_a_condensed_timeline_keeps_its_spike():
    result = reports.run(range(1, 21))
    result.targets[0].stages[3].timeline[17].ttft_p95_ms = 54321
    points = timelines(run_view(result))["pool-a"][1]["series"][1]["points"]
    assert (3 * 75 + 17.5, 54321) in points
    assert len(points) <= MAX_POINTS + 20


def test_the_trend_has_the_gates_band_and_the_changes_to_the_set_up():
    result, history = reports.nights(60)
    [trend] = trends(result, history).by_stage.values()
    [finding] = [finding for finding in result.regression.findings if finding.figure == "ttft.p95"]
    chart, accepted = trend.charts[0], history.runs[20].finished_at.timestamp()
    assert chart["band"] == (accepted, finding.low, finding.baseline, finding.high)
    assert (len(chart["series"][0]["points"]), len(chart["series"][0]["dots"])) == (60, 5)
    assert [(entry.name, text) for entry, text in trend.events] == [
        ("night-20", "image v1 to v2, accepted as the new baseline"),
        ("night-40", "image v2 to v3"),
        ("night-55", "image v3 to v4"),
    ]


def test_the_trend_of_an_older_run_ends_with_it():
    assert trends(night(5), Schedule(12).history).runs[-1].name == "night-5"
    assert "trend" not in sections(render(night(5), History()))


def test_the_manifest_reads_back_as_the_spec_that_was_run(tmp_path):
    result = reports.run((5, 10), 2)
    spec = BenchmarkSpec.model_validate(result.spec)
    result.spec |= {"cancel": True, "run": 3}
    (tmp_path / "again.yaml").write_text(setup.manifest(result))
    assert [manifest.spec for manifest in read_manifest(tmp_path / "again.yaml")] == [spec]


def test_hostile_text_opens_no_tag():
    html = render(*reports.hostile())
    assert "<img" not in html
    assert "<!--" not in html
    assert reports.HOSTILE in unescape(html)


def test_the_largest_run_with_a_full_history_fits_five_megabytes():
    result, (_, history) = reports.largest(), reports.nights()
    result.finished_at = history.runs[-1].finished_at
    assert len(render(result, history).encode()) < 5e6


def test_a_class_s_objective_is_among_the_key_figures():
    result = reports.run()
    [stage] = result.targets[0].stages
    stage.classes, stage.objectives = [stage.model_copy(update={"name": "chat"})], []
    assert "<dt>p95 TTFT of chat</dt>" in render(result)


def test_the_worst_miss_is_never_folded_away():
    result = reports.run((19, 21, 22, 23, 24, 25, 26, 40))
    shown, hidden = fold(answer.reasons(run_view(result)), 4)
    assert hidden and shown[0].startswith("pool-a/rate-40: p95 TTFT")
    three = [f"pool/rate-{rate}: p95 TTFT is {rate}00 ms" for rate in (5, 6, 7)]
    assert fold(three, 4) == (three, [])


def test_a_line_does_not_turn_back_where_an_overloaded_server_finishes_less():
    series = charts.load_charts(run_view(reports.searched_pools()))[0]["series"][0]
    assert [x for x, *_ in series["dots"]] == [13, 26, 30, pytest.approx(20.8)]
    assert [x for x, _ in series["points"]] == [13, 26, 30]


def texts_of(result, capsys):
    """In HTML without its tags, in Markdown without its escapes, and in the terminal."""
    show_result(result)
    page = unescape(re.sub(r"<script.*?</script>|<[^>]+>", " ", render(result), flags=re.DOTALL))
    return [
        " ".join(text.split()) for text in (page, render_markdown(result).replace("\\", ""), capsys.readouterr().out)
    ]


def test_every_format_gives_a_comparison_its_ranges_prices_workload_and_each_loser_s_reason(capsys):
    for text in texts_of(reports.searched_pools(), capsys):
        assert "medium costs 8,468 USD a month on 8 replicas (range 7,410 to 8,468)" in text
        assert "23.9 to 28.1" in text and "3.90 USD a GPU hour" in text
        assert "average 800 prompt tokens and 100 output tokens" in text
        assert "It costs 33% more than medium. It needs 14 replicas at 1.10 USD an hour, and medium needs 8" in text
        assert "In rate-1, p95 TTFT is 820 ms; the limit is 400 ms." in text


def test_every_format_explains_a_tie_between_costs_that_look_far_apart(capsys):
    for text in texts_of(reports.searched_pools(tolerance=0.25), capsys):
        assert "it may cost as little as 8,833 USD, and medium as much as 10,585" in text


def test_every_format_shows_a_slowdown_that_is_within_the_noise(capsys):
    result = gate(night(1, ttft=200), history_of([night(0)]), Gate())
    assert result.regression.outcome == "Unchanged"
    for text in texts_of(result, capsys):
        assert "+11.1%" in text and "within noise" in text.lower()
        assert "The baseline is the run night-0 of 2030-01-01" in text


def test_a_baseline_of_several_runs_is_named_by_its_first_and_last():
    result, _ = reports.nights(90)
    assert "the mean of 20 runs, from night-30 of 2030-01-31 00:00 UTC to night-49 of 2030-02-19" in render(result)
