"""Each limit of docs/reference/limits.md, at the API server and the operator."""

import json

import pytest

from latbench.kube.api import ApiError
from latbench.spec.size import json_bytes
from support.cluster import until
from support.largest import largest_spec
from support.limits import REFUSER, RESOURCES, STATED, benchmark, names_limit

ETCD_BYTES = 1536 * 1024


def create(ns, document, **query):
    path = f"/apis/{document['apiVersion']}/namespaces/{ns.name}/{document['kind'].lower()}s"
    return ns.api.call("POST", path, document, {"fieldValidation": "Strict", **query})


def first_status(ns, made):
    def status():
        return ns.get(made["kind"], made["metadata"]["name"])["status"]

    until(lambda: status().get("message"))
    return status()


def test_what_is_past_a_limit_is_refused_by_whom_the_page_says(ns):
    admitted = {}
    for number, (what, make) in enumerate(RESOURCES.items()):
        create(ns, make(STATED[what]), dryRun="All")
        past = make(STATED[what] + 1)
        if REFUSER[what] == "API server":
            with pytest.raises(ApiError) as refusal:
                create(ns, past)
            assert names_limit(what, str(refusal.value)), refusal.value
        else:
            admitted[what] = create(ns, past | {"metadata": {"name": f"past-{chr(97 + number)}"}})
    for what, made in admitted.items():
        status = first_status(ns, made)
        assert names_limit(what, status["message"]), status["message"]
        assert {condition["reason"] for condition in status["conditions"]} <= {"InvalidSpec", "InvalidInput"}
    assert not ns.find("Pod")


def test_nesting_that_is_too_deep_for_python_is_refused_and_the_operator_lives_on(plane, ns, operator):
    text = json.dumps(benchmark("deep", podTemplate="@")).replace('"@"', '{"a":' * 3000 + "1" + "}" * 3000)
    path = f"/apis/latbench.dev/v1alpha1/namespaces/{ns.name}/latencybenchmarks"
    plane.kubectl("create", "--raw", path, "-f", "-", text=text)
    message = until(lambda: plane.kubectl("get", "lb/deep", "-n", ns.name, "-o", "jsonpath={.status.message}"))
    assert "nested more than 64 levels" in message and operator.poll() is None


def test_the_largest_spec_leaves_room_in_etcd_for_any_status(plane, bare):
    text = json.dumps(benchmark("huge", **largest_spec()))
    stored = json.loads(
        plane.kubectl(
            "apply", "-n", bare.name, "-f", "-", "--dry-run=server", "-o", "json", "--show-managed-fields", text=text
        )
    )
    # kubectl stores the manifest a second time, in an annotation. The API server keeps the status's field names too.
    assert 1.8 * len(text) < json_bytes(stored) < ETCD_BYTES - 2 * STATED["A benchmark's status"]
