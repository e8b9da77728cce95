"""The optional kinds that latbench copies. Only their names are real: no controller or webhook runs for them."""

from latbench.kube.api import api_version
from support.cluster import until


def install_kind(api, kind):
    group, version = api_version(kind).split("/")
    name, schema = f"{kind.lower()}s.{group}", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
    }
    api.create({"kind": "CustomResourceDefinition", "metadata": {"name": name}, "spec": spec})

    def is_established():
        conditions = api.get("CustomResourceDefinition", None, name)["status"].get("conditions") or []
        return any((one["type"], one["status"]) == ("Established", "True") for one in conditions)

    until(is_established)


def template(labels=None, annotations=None, gpus=1, **container):
    container = {"name": "server", "image": "vllm:1", "resources": {"limits": {"nvidia.com/gpu": gpus}}, **container}
    return {"metadata": {"labels": labels or {}, "annotations": annotations or {}}, "spec": {"containers": [container]}}


def variables(pod):
    return {one["name"]: one.get("value", one.get("valueFrom", "")) for one in pod["spec"]["containers"][0]["env"]}
