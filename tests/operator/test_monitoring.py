"""The operator's /metrics, and the chart's alerts and dashboard, on a real Prometheus."""

import json
import re
from datetime import timedelta
from string import Template

import requests

from latbench.kube.history import import_history
from latbench.spec.schedule import SCHEDULE_KIND
from support.cluster import until
from support.control_plane import free_port, process, program, render
from support.nightly import SPEC, Schedule
from support.scheduled import Scheduled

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

    def alerts():
        return {(each["metric"]["alertname"], each["metric"].get("schedule")) for each in ask("ALERTS")}

    monkeypatch.setenv("LATBENCH_METRICS_ADDRESS", f"127.0.0.1:{port}")
    with process([program("prometheus"), *flags], tmp_path / "log"):
        until(lambda: alerts() == {("LatbenchOperatorAbsent", None)}, explain=(tmp_path / "log").read_text)
        with plane.operator({}):
            wanted = {("Regressed", "red"), ("ObjectivesMissed", "missed"), ("ScheduleStalled", "stalled")}
            until(lambda: alerts() == {(f"Latbench{alert}", name) for alert, name in wanted}, explain=alerts)
            [p95] = until(lambda: ask('latbench_latency_seconds{schedule="red", metric="ttft", percentile="95"}'))
            assert (p95["value"][1], p95["metric"]["namespace"]) == ("0.225", bare.name)
            [change] = ask('latbench_change_ratio{schedule="red", figure="ttft.p95"}')
            assert round(float(change["value"][1]), 2) == 0.25

            until(lambda: ask("latbench_capacity") and len(ask("latbench_schedule_stalled")) == 5)
            rules = {rule["alert"]: rule["expr"] for rule in objects["PrometheusRule"]["spec"]["groups"][0]["rules"]}
            next_year = rules["LatbenchRunOverdue"].replace("time()", "time() + 365 * 86400")
            assert {each["metric"]["schedule"] for each in ask(next_year)} == {"red", "missed", "idle"}

            dashboard = json.loads(objects["ConfigMap"]["data"]["latbench.json"])
            queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
            queries += re.findall(
                r"label_values\((.*?), \w+\)", "\n".join(v["query"] for v in dashboard["templating"]["list"])
            )
            assert len(queries) == 13
            for query in queries:
                schedule = "search" if "capacity" in query else "red"
                assert ask(Template(query).substitute(namespace=bare.name, schedule=schedule, percentile=95)), query

            bare.api.delete(bare.get(SCHEDULE_KIND, "idle"))
            until(lambda: not ask('{schedule="idle"}'))
