"""Each limit of docs/limits.md, at the API server and the operator."""

import pytest

from latbench.cluster.api import ApiError
from support.cluster import until
from support.limits import REFUSER, RESOURCES, STATED, names_limit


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
