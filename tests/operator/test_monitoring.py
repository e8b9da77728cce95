"""The operator's /metrics, and the chart's alerts and dashboard, on a real Prometheus."""

import json
import re
import time
from datetime import timedelta
from functools import partial
from string import Template

import requests

from latbench.driver import Measurements, Progress
from latbench.kube.history import import_history
from latbench.result.capacity import Capacity
from latbench.result.run import TargetResult
from latbench.spec.benchmark import KIND
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import until
from support.control_plane import free_port, process, program, render
from support.nightly import SPEC, Schedule
from support.scheduled import Scheduled
from support.stage_hand import LIVE, Coordinator, stage

VALUES = {"monitoring": {"serviceMonitor": True, "prometheusRule": True, "dashboard": True, "labels": {"team": "a"}}}


def rendered(**values):
    return {body["kind"]: body for body in render("latbench-operator", {"monitoring": VALUES["monitoring"] | values})}


def record(ns, name, *nights, **fields):
    made = Schedule(12)
    for night in nights:
        made.run(**night)
    runs = [run.model_copy(update={"finished_at": run.finished_at - timedelta(days=3650)}) for run in made.history.runs]
    import_history(ns.api, ns.name, name, runs)
    Scheduled(ns, SPEC, name, **fields)


def start_search(ns, name):
    target = {"name": "api", "url": "https://llm.example.com/v1", "price": {"perMillionOutputTokens": 1}}
    ns.benchmark(name, targets=[target], load={"search": {}, "workers": 1})
    return Coordinator(ns, name)


def finish_search(coordinator):
    capacity = Capacity(rate=5, stage="probe", limited_by="Server", message="found", probes=2, load_seconds=1)
    tokens = {"total": 10_000, "mean": 100}
    stages = [stage(name, promptTokens=tokens, outputTokens=tokens) for name in ("first", "probe")]
    coordinator.save(Measurements(target=TargetResult(name="api", capacity=capacity, stages=stages), finished=True))


def test_the_service_monitor_leads_to_the_metrics_port(plane):
    objects = rendered()
    monitor, service, pod = objects["ServiceMonitor"], objects["Service"], objects["Deployment"]["spec"]["template"]
    [endpoint], [port] = monitor["spec"]["endpoints"], service["spec"]["ports"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert (endpoint["port"], monitor["metadata"]["labels"]["team"]) == (port["name"], "a")
    assert {"name": port["targetPort"], "containerPort": 9090} in pod["spec"]["containers"][0]["ports"]


def test_an_operator_that_starts_anew_feeds_every_alert_and_panel(plane, bare, tmp_path, monkeypatch):
    search = {"capacity": {"rate": 40, "limitedBy": "Server", "message": "m", "probes": 5, "loadSeconds": 9}}
    missed = {"passed": False, "phase": "Failed", "reason": "ObjectiveMissed"}
    record(bare, "red", {"ttft": 225})
    record(bare, "missed", {"verdict": missed})
    record(bare, "search", {"target": search}, schedule="0 0 * * *", suspend=True)
    record(bare, "idle")
    record(bare, "stalled", timeZone="Nowhere")
    objects, port, web = rendered(), free_port(), f"127.0.0.1:{free_port()}"
    (tmp_path / "rules.json").write_text(json.dumps(objects["PrometheusRule"]["spec"]))
    job = {"job_name": "operator", "honor_labels": True, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (tmp_path / "config.json").write_text(
        json.dumps({"global": every, "rule_files": ["rules.json"], "scrape_configs": [job]})
    )
    flags = [f"--config.file={tmp_path}/config.json", f"--storage.tsdb.path={tmp_path}", f"--web.listen-address={web}"]

    def ask(query, **more):
        try:
            reply = requests.get(f"http://{web}/api/v1/query", {"query": query, **more}, timeout=20)
        except requests.ConnectionError:
            return []
        return [] if reply.status_code == 503 else reply.json()["data"]["result"]

    def once_scraped(series, also="vector(1)"):
        """Asks as of a scrape that had the series. A later one that takes over a second would hide them all."""
        stamps = until(lambda: ask(f"timestamp({series}) and on () {also}"))
        return partial(ask, time=stamps[0]["value"][1])

    def alerts():
        return {(each["metric"]["alertname"], each["metric"].get("schedule")) for each in ask("ALERTS")}

    monkeypatch.setenv("LATBENCH_METRICS_ADDRESS", f"127.0.0.1:{port}")
    with process([program("prometheus"), *flags], tmp_path / "log"):
        until(lambda: alerts() == {("LatbenchOperatorAbsent", None)}, explain=(tmp_path / "log").read_text)
        with plane.operator({}):
            wanted = {("Regressed", "red"), ("ObjectivesMissed", "missed"), ("ScheduleStalled", "stalled")}
            until(lambda: alerts() == {(f"Latbench{alert}", name) for alert, name in wanted}, explain=alerts)
            then = once_scraped("latbench_capacity", also="count(latbench_schedule_stalled) == 5")
            [p95] = then('latbench_latency_seconds{schedule="red", metric="ttft", percentile="95"}')
            assert (p95["value"][1], p95["metric"]["namespace"]) == ("0.225", bare.name)
            [change] = then('latbench_change_ratio{schedule="red", figure="ttft.p95"}')
            assert round(float(change["value"][1]), 2) == 0.25

            rules = {rule["alert"]: rule["expr"] for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]}
            next_year = rules["LatbenchRunOverdue"].replace("time()", "time() + 365 * 86400")
            assert {each["metric"]["schedule"] for each in then(next_year)} == {"red", "missed", "idle"}

            dashboard = json.loads(objects["ConfigMap"]["data"]["latbench.json"])
            queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
            queries += re.findall(
                r"label_values\((.*?), \w+\)", "\n".join(v["query"] for v in dashboard["templating"]["list"])
            )
            assert len(queries) == 30

            def fills_its_panel(query):
                schedule = "search" if "capacity" in query else "red"
                values = {"namespace": bare.name, "schedule": schedule, "benchmark": ".+", "percentile": 95}
                return then(Template(query).substitute(values))

            # The report is dated ahead, so that a slow machine does not see it expire.
            coordinator, live = (
                start_search(bare, "once"),
                LIVE.model_copy(update=dict.fromkeys(["tpot_ms", "e2e_ms"], LIVE.ttft_ms)),
            )
            report = Progress(stage="probe", step="Measuring", live=live, at=time.time() + 3600)
            bare.patch("ConfigMap", coordinator.arguments[1], data={"progress": report.model_dump_json()})
            then = once_scraped("latbench_live_latency_seconds")
            [p95] = then('latbench_live_latency_seconds{metric="ttft", percentile="95"}')
            assert (p95["value"][1], p95["metric"]["benchmark"]) == ("0.052", "once")
            assert [query for query in queries if "_live_" in query and not fills_its_panel(query)] == []
            assert not then("latbench_benchmark_latency_seconds")

            finish_search(coordinator)
            then = once_scraped("latbench_benchmark_latency_seconds")
            [p95] = then('latbench_benchmark_latency_seconds{metric="ttft", percentile="95"}')
            assert (p95["value"][1], p95["metric"]["stage"]) == ("0.07", "search")
            assert [query for query in queries if bool(fills_its_panel(query)) == ("_live_" in query)] == []

            bare.api.delete(bare.get(KIND, "once"))
            bare.api.delete(bare.get(SCHEDULE_KIND, "idle"))
            until(lambda: not ask('{schedule="idle"} or {benchmark="once"}'))
