"""Prices, demand and currency change on a finished benchmark, and its ranking follows with no load."""

import json
import subprocess

import pytest

from latbench.kube.api import API_VERSION, ApiError
from latbench.kube.storage import read_result
from latbench.spec.benchmark import KIND
from support.cluster import conditions, until
from support.runs import LATBENCH
from support.stage_hand import Coordinator, add_server


def repriced(ns, name, **spec):
    generation = ns.get(KIND, name)["metadata"]["generation"]
    ns.patch(KIND, name, spec=spec)
    return ns.when(name, lambda status: status["observedGeneration"] > generation)


def test_a_finished_benchmark_follows_its_prices_in_the_status_the_stored_result_and_the_command(plane, ns):
    add_server(ns)
    target = {"name": "prod", "service": {"name": "llm"}, "extraBody": {"top_k": 1}}
    ns.benchmark("pools", targets=[target])
    Coordinator(ns, "pools").finish()
    before = ns.finished("pools")
    stale, measured = ns.get(KIND, "pools"), ns.result("pools")
    assert "comparison" not in before
    with pytest.raises(ApiError, match="can change"):
        ns.patch(KIND, "pools", spec={"targets": [target | {"extraBody": {"top_k": 2}}]})

    # The pods did not show their GPUs, which matters only now that there is a price.
    repriced(ns, "pools", targets=[target | {"price": {"perGpuHour": 2}}])
    assert [problem.kind for problem in ns.result("pools").targets[0].problems] == ["GpuCountUnknown"]

    priced = [target | {"price": {"perGpuHour": 2, "gpus": 1}}]
    status = repriced(ns, "pools", targets=priced, demand={"rate": 10}, currency="EUR")
    assert "4,380 EUR a month on at most 3 replicas" in status["comparison"]["recommendation"]
    assert conditions(status)["Repriced"]["status"] == "True"
    assert (status["finishedAt"], status["verdict"]) == (before["finishedAt"], before["verdict"])
    assert ns.result("pools").comparison.recommendation == status["comparison"]["recommendation"]
    assert status["comparison"]["ranking"][0]["monthlyCost"] == 4380
    until(lambda: len(ns.children("pools", "result", "ConfigMap")) == 1)
    assert read_result(plane.api, stale).currency == "EUR"

    spec = {key: value for key, value in stale["spec"].items() if key != "run"}
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "pools"}, "spec": spec}
    cheaper = manifest | {"spec": spec | {"targets": priced, "demand": {"rate": 1}}}
    command = [*LATBENCH, "-n", ns.name, "apply", "-"]
    done = subprocess.run(command, input=json.dumps(cheaper), env=plane.env, capture_output=True, text=True)
    assert "1,460 EUR a month" in done.stdout, done.stderr

    repriced(ns, "pools", targets=[target], demand=None, currency=None)
    assert ns.result("pools") == measured and ns.status("pools")["startedAt"] == before["startedAt"]

    plane.api.delete(ns.get("ConfigMap", ns.status("pools")["resultConfigMaps"][0]))
    failure = conditions(repriced(ns, "pools", currency="USD"))["Repriced"]
    assert failure["status"] == "False" and "is gone" in failure["message"]
