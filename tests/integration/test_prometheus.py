"""On a real Prometheus, behind TLS and a password. Its history comes from exporters whose samples carry timestamps."""

import json
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import unquote_plus

import pytest
import requests
import trustme
import yaml

from latbench.kube.doctor import _series_findings
from latbench.report.keda import render_scaled_object
from latbench.result.run import Tally, TargetResult, Totals
from latbench.result.server import Replica, ServerFigures
from latbench.server_metrics.prometheus import has_caught_up, with_prometheus_figures
from latbench.server_metrics.promql import PrometheusSettings, Unavailable, raw_samples
from support.cluster import until
from support.control_plane import free_port, program
from support.exporter import exporter
from support.figures import stage_at, window
from support.simulator import scrape, simulator

PASSWORD, PASSWORD_HASH = "pässword", "$2b$04$abcdefghijklmnopqrstuum174eFeoTj0DHmtuueFaS3Wde4P7wHG"
AWKWARD_POD = 'a"} or {pod=~".*\\\n😀'


def history(t0):
    """400 s in which each pod's two engines finish one request a second from 50 s to 350 s."""

    def lines(name, labels, moments, value):
        text = ",".join(f"{label}={json.dumps(text, ensure_ascii=False)}" for label, text in labels.items())
        return [f"{name}{{{text}}} {value(at)} {(t0 + at) * 1000}\n" for at in moments]

    def server(pod, moments, namespace="ns", since=50, **scraped_by):
        for engine in "01":
            labels = {"namespace": namespace, "pod": pod, "engine": engine, **scraped_by}
            for name, each in (("request_success_total", 1), ("generation_tokens_total", 100)):
                yield from lines(
                    f"vllm:{name}", labels, moments, lambda at, n=each: n * (min(max(at, since), 350) - since)
                )
            yield from lines("vllm:num_requests_running", labels, moments, lambda at: 3)

    def gpu(watts, **labels):
        for name, value in (("GPU_UTIL", 50), ("POWER_USAGE", watts), ("FB_USED", 9000)):
            yield from lines(f"DCGM_FI_DEV_{name}", labels, range(0, 400, 15), lambda at, value=value: value)

    def deployed(name, value, *label_sets):
        for pod in ("llm.v2-5d9f-abcde", "llm.v2-5d9f-fghij", "llm.v2-other-5d9f-abcde"):
            for labels in label_sets:
                yield from lines(name, {"namespace": "keda", "pod": pod, **labels}, range(0, 401, 20), lambda _: value)

    engines = [{"engine": engine, "service": job} for engine in "01" for job in ("first-job", "second-job")]
    ranks = [{"dp_rank": str(gpu // 2), "tp_rank": str(gpu), "priority": at} for gpu in range(4) for at in ("", "1")]
    often = range(0, 401, 5)
    exporter_pod = {"namespace": "gpu-operator", "pod": "dcgm", "exported_namespace": "ns"}
    parts = [
        deployed("vllm:num_requests_running", 3, *engines),
        deployed("vllm:num_requests_waiting", 1, *engines),
        deployed("sglang:num_running_reqs", 3, *ranks),
        deployed("sglang:num_queue_reqs", 1, *ranks),
        server("a", often),
        server("a", range(2, 400, 15), service="second-job"),
        server("a", often, namespace="other"),
        server("a-2", often),
        server("theirs", often, namespace="other"),
        gpu(300, UUID="4", Hostname="n", namespace="ns", pod="dcgm", exported_namespace="other", exported_pod="theirs"),
        gpu(300, UUID="5", Hostname="n", namespace="other", pod="theirs"),
        server(AWKWARD_POD, often),
        server("rare", range(0, 401, 60)),
        server("recreated", range(0, 201, 5), address="old"),
        server("recreated", range(210, 401, 5), address="new", since=205),
        gpu(200, UUID="1", Hostname="n", exported_pod="a", **exporter_pod),
        gpu(200, UUID="1", Hostname="n", exported_pod="a", service="second-job", **exporter_pod),
        gpu(100, UUID="2", hostname="m", namespace="ns", pod="a-2"),
        gpu(999, UUID="3", Hostname="n", exported_pod="neighbour", **exporter_pod),
    ]
    return "".join(line for part in parts for line in part)


def has_sample(settings, pod, after):
    try:
        rows = raw_samples(settings, ["vllm:num_requests_running"], {"pod": pod}, after, time.time())
    except Unavailable:
        return False
    return len(rows) >= 2 and all(row.points[-1][0] > after for row in rows)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    command = [program("prometheus"), "--config.file=config.yml", "--web.config.file=web.yml", "--log.level=error"]
    folder, authority, t0 = tmp_path_factory.mktemp("prometheus"), trustme.CA(), int(time.time()) - 405
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "cert.pem")
    (folder / "password").write_text(PASSWORD + "\n")
    tls = {"cert_file": "cert.pem", "key_file": "cert.pem"}
    (folder / "web.yml").write_text(json.dumps({"tls_server_config": tls, "basic_auth_users": {"u": PASSWORD_HASH}}))
    past = history(t0)
    with exporter(lambda _: past) as past_url, simulator("--slowdown", 0.1) as live_url:
        live = {"targets": [live_url.removeprefix("http://")], "labels": {"namespace": "ns", "pod": "live"}}
        targets = {"past": {"targets": [past_url.removeprefix("http://")]}, "live": live, "live-again": live}
        jobs = [{"job_name": name, "static_configs": [target]} for name, target in targets.items()]
        (folder / "config.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
        address = f"127.0.0.1:{free_port()}"
        files = {"password_file": str(folder / "password"), "ca_file": str(folder / "ca.pem")}
        settings = PrometheusSettings(f"https://{address}/", username="u", timeout_s=60, **files)
        with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
            try:
                until(lambda: has_sample(settings, "a", t0))
                yield SimpleNamespace(settings=settings, t0=t0, live_url=live_url)
            finally:
                process.kill()


def measured(t0, stage_server=None, server=None, start=100, seconds=120):
    stage = stage_at(2, window=window(t0 + start, seconds, after=t0 + start - 10), server=stage_server)
    return TargetResult(name="t", started=t0 + 49, ended=t0 + 351, stages=[stage], server=server)


def scraped(*pods, **fields):
    return ServerFigures(source="Scrape", replicas=[Replica(name=pod) for pod in pods], **fields)


@pytest.mark.parametrize("server", ["vLLM", "SGLang"])
def test_the_query_for_keda_counts_each_request_of_the_deployment_once(real, server):
    [trigger] = yaml.safe_load(render_scaled_object(server, "keda", "llm.v2", "http://p", 1))["spec"]["triggers"]
    query = {"query": trigger["metadata"]["query"], "time": real.t0 + 300}
    access = {"auth": ("u", PASSWORD.encode()), "verify": real.settings.ca_file, "timeout": 60}
    [row] = requests.get(f"{real.settings.url}api/v1/query", query, **access).json()["data"]["result"]
    pods, schedulers = 2, 2
    assert float(row["value"][1]) == pods * schedulers * (3 + 1)


@pytest.mark.parametrize("pod", ["a", AWKWARD_POD], ids=["scraped twice", "awkward name"])
def test_only_the_named_pod_of_the_namespace_counts_and_only_once(real, pod):
    target = with_prometheus_figures(measured(real.t0), real.settings, "ns", [pod])
    stage = target.stages[0].server
    assert (target.server.source, target.server.requests, target.server.output_tokens) == ("Prometheus", 600, 60_000)
    assert (stage.requests, stage.running.mean, stage.incomplete) == (240, 6, None)


@pytest.mark.parametrize(
    "pod", ["theirs", "dcgm", "", ".*", 'theirs",namespace="other', 'x"} or {pod="theirs', 'x"}[1h] or {a="\\']
)
def test_no_pod_name_reaches_the_series_or_gpus_of_another_namespace(real, pod):
    theirs = with_prometheus_figures(measured(real.t0), real.settings, "other", ["theirs"])
    assert (theirs.server.requests, theirs.stages[0].gpu.gpus) == (600, 2)
    ours = with_prometheus_figures(measured(real.t0), real.settings, "ns", [pod])
    assert (ours.problems, ours.server.source, ours.stages[0].gpu.gpus) == ([], None, None)


def test_times_that_a_coordinator_made_up_cannot_keep_the_operator_asking(real, monkeypatch):
    monkeypatch.setattr("latbench.server_metrics.prometheus.MAX_READ_TIME_S", 0.2)
    target = TargetResult(name="t", started=0, ended=1e300)
    assert has_caught_up(target, real.settings, "ns", ["a"])
    assert "took more than" in with_prometheus_figures(target, real.settings, "ns", ["a"]).server.missing


def test_a_pod_that_is_recreated_under_its_name_keeps_its_counts(real):
    server = with_prometheus_figures(measured(real.t0), real.settings, "ns", ["recreated"]).server
    assert (server.requests, server.incomplete) == (2 * (150 + 145), "recreated restarted")


def test_gpus_are_found_under_either_labelling_and_count_once(real):
    stage = with_prometheus_figures(measured(real.t0), real.settings, "ns", ["a", "a-2"]).stages[0]
    expected = {"gpus": 2, "utilization": 0.5, "memoryUsedMib": 9000, "powerWatts": 300, "joulesPerOutputToken": 1.5}
    assert (stage.gpu.stored(), stage.server.timeline[-1].gpu_utilization) == (expected, 0.5)
    assert (
        "no DCGM series"
        in with_prometheus_figures(measured(real.t0), real.settings, "other", ["a"]).stages[0].gpu.missing
    )


@pytest.mark.parametrize(
    ("pods", "source"),
    [(["a", "a-2"], "Prometheus"), (["rare"], "Scrape"), (["a", "unknown"], "Scrape"), (["unknown"], "Scrape")],
)
def test_the_direct_scrape_stays_where_prometheus_lacks_a_pod_or_scrapes_too_rarely(real, pods, source):
    target = measured(real.t0, scraped(*pods, other_requests=7))
    server = with_prometheus_figures(target, real.settings, "ns", pods).stages[0].server
    assert (server.source, server.other_requests) == (source, 7)


@pytest.mark.parametrize(("count", "source"), [(600, "Prometheus"), (590, "Scrape")])
def test_the_whole_runs_exact_counts_are_never_replaced_by_others(real, count, source):
    target = measured(real.t0, server=scraped("a", requests=count, output_tokens=100 * count))
    server = with_prometheus_figures(target, real.settings, "ns", ["a"]).server
    assert (server.source, server.requests) == (source, count)


@pytest.mark.parametrize(("warmup_s", "source"), [(0, "Scrape"), (5, "Prometheus")])
def test_the_exact_counts_of_a_stage_with_no_warm_up_are_never_replaced_by_others(real, warmup_s, source):
    target = measured(real.t0, scraped("a", requests=247, output_tokens=24_700))
    target.stages[0].window.warmup_seconds = warmup_s
    server = with_prometheus_figures(target, real.settings, "ns", ["a"]).stages[0].server
    assert (server.source, server.requests == 247) == (source, source == "Scrape")


@pytest.fixture
def without_name_patterns(real):
    """The real Prometheus, behind a proxy that refuses a pattern for the name as Google's does."""

    def proxy(request):
        if "__name__=~" in unquote_plus(request.path):
            return 400, '{"status": "error", "error": "=~ is an unsupported matchtype for the __name__ label"}'
        url, auth = real.settings.url.rstrip("/") + request.path, (b"u", PASSWORD.encode())
        answer = requests.get(url, auth=auth, verify=real.settings.ca_file, timeout=60)
        return answer.status_code, answer.content

    with exporter(proxy) as url:
        yield PrometheusSettings(url, timeout_s=60)


def test_a_prometheus_that_refuses_name_patterns_gives_the_same_figures(real, without_name_patterns):
    target = with_prometheus_figures(measured(real.t0), without_name_patterns, "ns", ["a"])
    assert (target.server.requests, target.stages[0].gpu.power_watts) == (600, 200)
    assert target == with_prometheus_figures(measured(real.t0), real.settings, "ns", ["a"])


def test_the_doctors_queries_need_no_name_pattern(real, without_name_patterns):
    def count(series):
        query = {"query": f"count({series})", "time": real.t0 + 300}
        rows = requests.get(f"{without_name_patterns.url}/api/v1/query", query, timeout=60).json()["data"]["result"]
        return int(rows[0]["value"][1]) if rows else 0

    assert [finding[0] for finding in _series_findings(count)] == ["ok", "ok"]


def test_with_neither_source_both_reasons_are_given(real):
    target = measured(real.t0, ServerFigures(missing="HTTP 403"))
    missing = with_prometheus_figures(target, real.settings, "ns", ["b"]).stages[0].server.missing
    assert missing == "HTTP 403; b: Prometheus has no series of this pod"


def test_a_live_servers_counts_are_exact_once_prometheus_has_caught_up(real):
    until(lambda: has_sample(real.settings, "live", real.t0))
    started = time.time() + 1
    until(lambda: has_sample(real.settings, "live", started))
    for _ in range(5):
        requests.post(f"{real.live_url}/v1/completions", json={"prompt": "a b c", "max_tokens": 7}, timeout=60)
    target = TargetResult(name="t", started=started, ended=time.time(), totals=Totals(measured=Tally(requests=3)))
    until(lambda: has_sample(real.settings, "live", target.ended))
    assert has_caught_up(target, real.settings, "ns", ["live"])
    server = with_prometheus_figures(target, real.settings, "ns", ["live"]).server
    assert (server.requests, server.prompt_tokens, server.output_tokens, server.other_requests) == (5, 15, 35, 2)
    assert server.e2e_ms == pytest.approx(1000 * scrape(real.live_url)["e2e_request_latency_seconds_sum"] / 5)


@pytest.mark.parametrize(
    ("pod", "ended", "now", "expected"),
    [
        ("rare", 370, 380, False),
        ("rare", 370, 440, False),
        ("rare", 370, 455, True),
        ("a", 370, 380, True),
        ("unknown", 370, 371, True),
    ],
)
def test_the_wait_for_a_last_sample_ends_after_the_ingest_delay(real, monkeypatch, pod, ended, now, expected):
    clock = SimpleNamespace(time=lambda: real.t0 + now, monotonic=time.monotonic)
    monkeypatch.setattr("latbench.server_metrics.prometheus.time", clock)
    assert has_caught_up(TargetResult(name="t", ended=real.t0 + ended), real.settings, "ns", [pod]) is expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"username": "nobody"}, "HTTP 401; check the credentials"),
        ({"ca_file": None}, "TLS certificate"),
        ({"password_file": "no-such-file"}, "FileNotFoundError"),
        ({"url": "no-scheme"}, "check the URL"),
        ({"url": f"http://127.0.0.1:{free_port()}"}, "the operator cannot connect to it"),
    ],
)
def test_a_prometheus_that_cannot_be_used_leaves_a_note_and_the_scraped_figures(real, change, cause):
    before = measured(real.t0, scraped("a", requests=9))
    target = with_prometheus_figures(before, replace(real.settings, **change), "ns", ["a"])
    assert [(problem.effect, cause in problem.message) for problem in target.problems] == [("Note", True)]
    assert target.stages[0].server.stored() == before.stages[0].server.stored()


def test_the_token_and_tenant_are_sent_and_a_rotated_token_is_picked_up(tmp_path):
    seen, token = set(), tmp_path / "token"

    def gateway(request):
        seen.add((request.headers["Authorization"], request.headers["X-Scope-OrgID"]))
        return '{"data": {"result": []}}'

    with exporter(gateway) as url:
        settings = PrometheusSettings(url, bearer_token_file=str(token), tenant="team")
        for text in ("one\n", "two", "secret\nX-Injected: 1"):
            token.write_text(text)
            target = with_prometheus_figures(measured(0), settings, "ns", ["a"])
    assert seen == {("Bearer one", "team"), ("Bearer two", "team")}
    assert target.problems
    assert "secret" not in target.model_dump_json()


@pytest.mark.parametrize(
    "answer",
    ['{"warnings": ["store down"], "data": {"result": []}}', "<html>", "[]", '{"data": {"result": [1]}}', (503, "")],
)
def test_a_partial_or_strange_answer_is_not_used(answer):
    with exporter(lambda _: answer) as url:
        assert (
            "Prometheus was not used"
            in with_prometheus_figures(measured(0), PrometheusSettings(url), "ns", ["a"]).server.missing
        )
