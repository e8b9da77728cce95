"""Tests that start their own operators."""

import json

from latbench.spec.benchmark import KIND
from support.cluster import until
from support.control_plane import render
from support.scheduled import Scheduled
from support.stage_hand import Coordinator, add_server, stage

SERVICE = [{"name": "prod", "service": {"name": "llm"}}]


def calls(plane, account):
    events = map(json.loads, plane.audit_log.read_text().splitlines())
    return [event for event in events if event["user"]["username"].endswith(f":{account}") and "objectRef" in event]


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


def test_a_withdrawn_permission_is_named_and_the_run_goes_on_once_it_is_back(plane, bare):
    add_server(bare)
    with plane.operator({"watchNamespace": bare.name}, release="docked"):
        [role] = bare.find("Role")
        name, rules = role["metadata"]["name"], role["rules"]
        bare.patch("Role", name, rules=[rule for rule in rules if rule["resources"] != ["services"]])
        bare.benchmark("patient", targets=SERVICE)
        assert 'cannot get resource "services"' in bare.target_when("patient", reason="Forbidden")["message"]
        bare.patch("Role", name, rules=rules)
        Coordinator(bare, "patient").finish()
        assert bare.finished("patient")["phase"] == "Passed"


def test_an_install_for_one_namespace_uses_every_verb_that_it_is_given_and_needs_no_other(plane, bare):
    values = {"watchNamespace": bare.name, "rbac": {"aggregate": False}}
    add_server(bare)
    with plane.operator(values, release="narrow"):
        bare.benchmark(
            "all", targets=[*SERVICE, {"name": "direct", "deployment": {"name": "llm"}}], ttlSecondsAfterFinished=0
        )
        Coordinator(bare, "all").finish()
        Coordinator(bare, "all").finish()
        until(lambda: not bare.get(KIND, "all"))
        Scheduled(bare, {"targets": SERVICE}).after(lambda run: Coordinator(bare, run).finish())
    made = calls(plane, "narrow-operator")
    assert [call["requestURI"] for call in made if call.get("responseStatus", {}).get("code") == 403] == []
    used = {
        ("/".join(filter(None, map(call["objectRef"].get, ["resource", "subresource"]))), call["verb"]) for call in made
    }
    rules = [rule for body in render("latbench-operator", values) for rule in body.get("rules", [])]
    assert {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]} == used
