import pytest

from latbench.result.run import Tally, TargetResult, Totals
from latbench.result.stage import DiscardedAttempt
from latbench.server_metrics.analysis import stage_figures, with_server_figures
from latbench.server_metrics.findings import server_problems
from latbench.server_metrics.series import PodSeries, TargetSeries
from latbench.server_metrics.traffic import Snapshot, other_requests, traffic_between
from support.figures import stage_at, window

OURS = Tally(requests=20, output_tokens=2000)


def series_of(**pods):
    """Each pod's readings at 10 s and 40 s. The first are zero unless a pair is given."""
    series = TargetSeries()
    for name, readings in pods.items():
        series.pods[name] = PodSeries()
        first, last = readings if isinstance(readings, tuple) else (dict.fromkeys(readings, 0), readings)
        series.pods[name].add(10, first)
        series.pods[name].add(40, last)
    return series


def scrapes(unread=None, **pods):
    series = series_of(**pods)
    return [Snapshot({name: pod.samples[at] for name, pod in series.pods.items()}, unread) for at in (0, 1)]


def served(requests, tokens_each):
    return {"requests": requests, "output_tokens": requests * tokens_each}


@pytest.mark.parametrize(
    ("readings", "state"),
    [
        ({"requests": 0, "running": 0}, "Idle"),
        ({"requests": 1, "output_tokens": 5, "running": 0}, "Idle"),
        ({"output_tokens": 0, "running": 0}, "Idle"),
        ({"requests": 2, "running": 0}, "Busy"),
        ({"requests": 0, "output_tokens": 90, "running": 1}, "Busy"),
        ({"output_tokens": 300, "running": 0}, "Busy"),
        ({"output_tokens": 0, "running": 0, "waiting": 5}, "Unknown"),
        ({"output_tokens": 0}, "Unknown"),
        (({"requests": 50, "running": 0}, {"requests": 0, "running": 0}), "Unknown"),
    ],
)
def test_a_server_without_our_load_is_idle_busy_or_unknown(readings, state):
    assert traffic_between(*scrapes(a=readings)).state == state


def test_a_pod_that_was_not_read_leaves_the_answer_unknown_unless_another_is_busy():
    assert traffic_between(*scrapes("b: HTTP 503", a=served(0, 0))) == ("Unknown", "b: HTTP 503")
    assert traffic_between(*scrapes("b: HTTP 503", a=served(9, 9))).state == "Busy"
    assert traffic_between(*scrapes("url: HTTP 404")) == ("Unknown", "url: HTTP 404")


@pytest.mark.parametrize(
    ("pods", "others"),
    [
        ({"a": served(20, 1), "b": served(20, 100)}, 0),
        ({"a": served(12, 1), "b": served(8, 1), "c": served(20, 100)}, 0),
        ({"qwen-prefill-0": {"requests": 20}, "qwen-decode-0": {"requests": 20}}, 0),
        ({"a": served(20, 100), "b": served(20, 100)}, 20),
        ({"a": served(40, 1), "b": served(40, 100)}, 20),
        ({"a": {"requests": 20}, "b": {"requests": 20}}, 20),
        ({"a": {"output_tokens": 2000}}, 0),
        ({"a": {"output_tokens": 2700}}, 7),
    ],
)
def test_others_requests_are_counted_and_prefill_pods_are_not(pods, others):
    assert other_requests(*scrapes(**pods), OURS) == (others, None, False)


@pytest.mark.parametrize(
    ("readings", "uncertainty"),
    [((served(50, 100), served(20, 100)), "restarted"), (served(9, 100), "only 9 of"), ({"running": 0}, "neither")],
)
def test_a_count_that_can_hide_others_requests_says_so(readings, uncertainty):
    assert uncertainty in other_requests(*scrapes(a=readings), OURS).uncertainty


def test_a_request_counts_once_with_its_time_on_both_kinds_of_pod():
    prefill = {**served(200, 1), "prompt_tokens": 1000, "ttft_sum": 20, "ttft_count": 200}
    decode = {**served(50, 100), "prompt_tokens": 250, "ttft_sum": 1, "ttft_count": 50}
    series = series_of(p=prefill, d1=decode, d2=decode, d3=decode, d4=decode)
    totals = Totals(measured=Tally(requests=200))
    target = TargetResult(name="t", started=10, ended=40, totals=totals, stages=[stage_at(window=window(10, 30))])
    target = with_server_figures(target, series, "Scrape")
    for server in target.server, target.stages[0].server:
        assert (server.requests, server.prompt_tokens, server.output_tokens) == (200, 1000, 20_000)
        assert server.ttft_ms == pytest.approx(120)
        assert {(each.role, each.share) for each in server.replicas} == {("Prefill", 1), (None, 0.25)}
    assert (target.server.other_requests, server_problems(target.stages[0], target)) == (0, [])


def test_labels_tell_the_roles_where_tokens_cannot_and_each_role_has_its_own_queue():
    def queued(seconds, waiting):
        counters = {**served(20, 1), "queue_sum": seconds, "queue_count": 20}
        return dict.fromkeys(counters, 0) | {"waiting": waiting}, counters | {"waiting": waiting}

    pods, roles = {"a": queued(4, 7), "b": queued(1, 2)}, {"a": "Prefill", "b": "Decode"}
    before, after = scrapes(**pods)
    assert other_requests(before, after, OURS).at_least == 20
    assert other_requests(before, after._replace(roles=roles), OURS).at_least == 0
    series = series_of(**pods)
    series.roles = roles
    server = stage_figures(series, window(10, 30), "Scrape", None)
    assert (server.requests, server.queue_ms) == (20, 250)
    queues = [(role.role, role.requests, role.queue_ms, role.waiting.max) for role in server.roles]
    assert queues == [("Prefill", 20, 200, 7), ("Decode", 20, 50, 2)]


def test_a_discarded_attempt_is_neither_other_traffic_nor_part_of_the_stage_before_it():
    series = TargetSeries({"a": PodSeries()})
    for at, requests in {0: 0, 9: 9, 15: 60, 20: 110, 30: 120}.items():
        series.pods["a"].add(at, {"requests": requests})
    repeated = stage_at(window=window(20, 10, after=20), discarded_attempts=[DiscardedAttempt(start=11, problems=[])])
    totals = Totals(measured=Tally(requests=20), discarded=Tally(requests=100))
    stages = [stage_at(window=window(0, 10, after=0)), repeated]
    target = TargetResult(name="t", started=0, ended=30, totals=totals, stages=stages)
    target = with_server_figures(target, series, "Prometheus")
    assert [stage.server.requests for stage in target.stages] == [9, 10]
    assert (target.server.requests, target.server.other_requests) == (120, 0)


def test_the_cool_down_is_left_out_of_a_stage_s_server_figures():
    series = TargetSeries({"a": PodSeries()})
    for at in range(100):
        series.pods["a"].add(at, {"requests": at})
    cooled = window(10, 30, drain=20).model_copy(update={"cooldown_seconds": 10})
    assert stage_figures(series, cooled, "Scrape", None).requests == 30
