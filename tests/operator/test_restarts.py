"""Tests that start their own operators."""

import os
import random
import re
import time
from contextlib import suppress

import pytest
import requests

from latbench.driver import Progress
from latbench.kube.api import Api
from latbench.spec.benchmark import KIND
from latbench_operator.benchmark.reconcile import reconcile
from latbench_operator.settings import Settings
from support.cluster import Namespace, until
from support.stage_hand import (
    Coordinator,
    add_replica,
    add_server,
    add_stateful_server,
    between,
    new_pods,
    remove,
    stage,
    start,
)

SERVICE = [{"name": "prod", "service": {"name": "llm"}}]
SHARDS = [{"name": "prod", "service": {"name": "shard"}}]


def test_a_run_outlives_its_operator_and_two_at_once_make_one_set_of_pods(plane, bare):
    add_server(bare)
    with plane.operator({}), plane.operator({}):
        bare.benchmark("steady", targets=SERVICE)
        coordinator = Coordinator(bare, "steady")
    pods = {pod["metadata"]["uid"] for pod in bare.find("Pod")}
    coordinator.finish(stage("measured-alone"))
    with plane.operator({}), plane.operator({}):
        assert bare.finished("steady")["summary"]["stage"] == "measured-alone"
        until(lambda: not bare.children("steady", "coordinator,worker"))
    assert {pod["metadata"]["uid"] for pod in bare.find("Pod")} <= pods
    assert bare.result("steady").verdict.passed


def test_a_budget_goes_on_counting_from_the_servers_start_after_a_restart(plane, bare):
    ns = Namespace(plane.api, security="baseline")
    pool = {"name": "a", "vllm": {"model": "Qwen/Qwen3-4B", "gpus": 2}, "price": {"perGpuHour": 3}}
    with plane.operator({}):
        ns.benchmark("metered", targets=[pool], budget={"cost": 30})
        start(ns, new_pods(ns, "metered", "server")[0])
        since = ns.target_when("metered", phase="Starting")["spend"]["since"]
    with plane.operator({}):
        coordinator = Coordinator(ns, "metered")
        allowance = coordinator.observe().allowance
        assert (allowance.since, allowance.gpus, allowance.cost) == (since, 2, 30)
        finished_at = time.time()
        coordinator.finish()
        ns.finished("metered")
    spend = ns.result("metered").spend.stored()
    assert spend["gpuHours"] * 3600 / 2 >= int(finished_at) - since - 0.01
    assert spend["cost"] == pytest.approx(3 * spend["gpuHours"])


def test_a_withdrawn_permission_is_named_and_the_run_goes_on_once_it_is_back(plane, bare):
    add_server(bare)
    with plane.operator({"watchNamespace": bare.name}, release="docked"):
        [role] = bare.find("Role")
        name, rules = role["metadata"]["name"], role["rules"]
        bare.patch("Role", name, rules=[rule for rule in rules if rule["resources"] != ["services"]])
        bare.benchmark("patient", targets=SERVICE)
        assert 'cannot get resource "services"' in bare.target_when("patient", reason="Forbidden")["message"]
        bare.patch("Role", name, rules=rules)
        coordinator = Coordinator(bare, "patient")
        bare.patch("Role", name, rules=[rule for rule in rules if rule["resources"] != ["pods"]])
        assert 'cannot list resource "pods"' in bare.target_when("patient", reason="Forbidden")["message"]
        coordinator.finish()
        bare.patch("Role", name, rules=rules)
        assert bare.finished("patient")["phase"] == "Passed"


def test_a_pod_replaced_under_its_name_while_the_operator_is_away_voids_the_stages_that_nobody_watched(plane, bare):
    pods = add_stateful_server(bare)
    with plane.operator({}):
        bare.benchmark("unseen", targets=SHARDS)
        coordinator = Coordinator(bare, "unseen")
        watched = between("watched", time.time() - 10, time.time() - 1)
        coordinator.show(Progress(percent=50))
        bare.when("unseen", lambda status: status["progress"] == "50%")
    remove(bare, pods[0])
    add_replica(bare, "shard-0", "shard", {"kind": "StatefulSet", "name": "shard"})
    coordinator.finish(watched, between("unwatched", time.time() - 1, time.time()))
    with plane.operator({}):
        status = bare.finished("unseen")
    assert (status["phase"], status["verdict"]["reason"]) == ("Error", "TargetEvicted")
    assert [one.valid for one in bare.result("unseen").targets[0].stages] == [True, False]


def test_a_managed_server_that_goes_with_its_last_reply_in_the_middle_of_a_pass_voids_the_stage(plane, bare):
    class LosesTheServer(Api):
        def get(self, kind, namespace, name):
            if name.endswith("-link"):  # The pass has listed the pods by now.
                remove(ns, server)
                coordinator.finish(between("last", time.time() - 1, time.time()))
            return super().get(kind, namespace, name)

    ns = Namespace(plane.api, security="baseline")
    with plane.operator({}):
        ns.benchmark("cut", targets=[{"name": "own", "vllm": {"model": "m"}}])
        [server] = new_pods(ns, "cut", "server")
        start(ns, server)
        coordinator = Coordinator(ns, "cut")
    reconcile(LosesTheServer(plane.api.configuration), Settings(image="unused"), lambda *_: None, ns.name, "cut")
    with plane.operator({}):
        status = ns.finished("cut")
    assert (status["phase"], status["verdict"]["reason"]) == ("Error", "TargetEvicted")


def test_a_cancel_stops_the_load_with_no_operator_and_taking_it_back_makes_no_pass(plane, bare):
    add_server(bare)
    with plane.operator({}):
        bare.benchmark("halted", targets=SERVICE)
        coordinator = Coordinator(bare, "halted")
    bare.patch(KIND, "halted", spec={"cancel": True})
    until(lambda: coordinator.observe().cancel)
    coordinator.report(stage("first"), finished=True, cancelled=True)
    bare.patch(KIND, "halted", spec={"cancel": False})
    with plane.operator({}):
        status = bare.finished("halted")
    assert (status["phase"], status["verdict"]["reason"]) == ("Error", "Interrupted")
    assert status["targets"][0]["stages"][0]["name"] == "first"


def test_a_restart_touches_no_finished_benchmark_and_watches_only_its_own_objects(plane, bare):
    with plane.operator({}):
        bare.benchmark("old", targets=[{"name": "hosted", "url": "http://old"}])
        Coordinator(bare, "old").finish()
        bare.finished("old")
        for pod in bare.find("Pod"):
            remove(bare, pod)
        until(lambda: len(bare.find("ConfigMap")) == 1)
    with plane.operator({}, release="later"):
        bare.benchmark("sentinel", targets=SERVICE, cancel=True)
        bare.finished("sentinel")
    made = plane.calls("later-operator")
    assert not [call["requestURI"] for call in made if re.search(rf"/{bare.name}/.*(/|%3D)old\b", call["requestURI"])]
    wide = [call for call in made if call["objectRef"].get("resource") in ("pods", "configmaps")]
    wide = [call["requestURI"] for call in wide if "namespace" not in call["objectRef"]]
    assert wide and all("labelSelector=latbench.dev" in uri for uri in wide)


def test_a_stalled_reconcile_fails_the_liveness_probe(plane, bare, tmp_path):
    os.mkfifo(token := tmp_path / "token")  # Reading it never returns, like a volume that hangs.
    address = f"127.{random.randrange(1, 255)}.{random.randrange(255)}.1"
    settings = {"prometheus": {"url": "http://127.0.0.1:9", "bearerTokenFile": str(token)}}

    def probe():
        with suppress(requests.ConnectionError), requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://{address}:8080/healthz", timeout=30).status_code

    add_server(bare)
    with plane.operator({"stalledAfter": "3s"}, settings=settings, POD_IP=address):
        until(lambda: probe() == 200)
        bare.benchmark("stuck", targets=SERVICE)
        Coordinator(bare, "stuck").finish()
        until(lambda: probe() == 500)
        assert bare.status("stuck")["targets"][0]["phase"] == "Collecting"
