"""Tests that start their own operators."""

from support.cluster import until
from support.stage_hand import Coordinator, add_server, stage

SERVICE = [{"name": "prod", "service": {"name": "llm"}}]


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
