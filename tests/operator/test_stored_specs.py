"""A percentile that is a fraction is refused, unless an earlier release has stored it."""

import base64
import json

import pytest
import requests

from latbench.kube.api import ApiError
from latbench.spec.benchmark import GROUP, KIND, VERSION
from latbench.spec.schedule import SCHEDULE_KIND

TARGETS = [{"name": "a", "url": "http://llm"}]
FRACTION = [{"metric": "ttft", "percentile": 0.95, "max": "1s"}]


def resource(kind, spec, namespace):
    spec = spec if kind == KIND else {"schedule": "0 2 * * *", "template": spec}
    metadata = {"name": "fraction", "namespace": namespace}
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind, "metadata": metadata, "spec": spec}


def collection(kind, namespace):
    return f"/apis/{GROUP}/{VERSION}/namespaces/{namespace}/{kind.lower()}s"


@pytest.mark.parametrize("kind", [KIND, SCHEDULE_KIND])
@pytest.mark.parametrize(
    "part", [{"objectives": FRACTION}, {"workload": {"mix": [{"name": "c", "objectives": FRACTION}]}}]
)
def test_the_api_server_asks_for_a_percentage(plane, kind, part):
    body = resource(kind, {"targets": TARGETS, **part}, "default")
    with pytest.raises(ApiError, match="such as 95 for p95"):
        plane.api.call("POST", collection(kind, "default"), body, {"dryRun": "All"})
    mended = json.loads(json.dumps(body).replace("0.95", "95"))
    plane.api.call("POST", collection(kind, "default"), mended, {"dryRun": "All"})


@pytest.mark.parametrize(("kind", "field"), [(KIND, "cancel"), (SCHEDULE_KIND, "suspend")])
def test_a_stored_fraction_can_still_be_stopped(plane, bare, kind, field):
    body = resource(kind, {"targets": TARGETS, "objectives": FRACTION}, bare.name)
    body["metadata"] |= {"uid": f"{field}-uid", "generation": 1, "creationTimestamp": "2027-01-01T00:00:00Z"}
    entry = {"key": f"/registry/{GROUP}/{kind.lower()}s/{bare.name}/fraction", "value": json.dumps(body)}
    encoded = {name: base64.b64encode(text.encode()).decode() for name, text in entry.items()}
    requests.post(f"{plane.etcd}/v3/kv/put", json=encoded, timeout=30).raise_for_status()

    plane.kubectl("patch", kind, "fraction", "-n", bare.name, "--type=merge", "-p", json.dumps({"spec": {field: True}}))
    stored = plane.api.get(kind, bare.name, "fraction")
    assert stored["spec"][field]
    plane.api.replace(stored | {"status": {"observedGeneration": 2}}, "status")
    assert plane.api.get(kind, bare.name, "fraction")["status"]["observedGeneration"] == 2
