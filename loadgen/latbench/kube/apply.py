"""Puts a manifest's documents into a cluster, by server-side apply."""

from typing import NamedTuple
from urllib.parse import quote

from latbench.errors import BadInput, CannotMeasure
from latbench.kube.api import API_VERSION, Api, ApiError, Object
from latbench.kube.status import status_of
from latbench.manifest.reader import Manifest, parse_spec
from latbench.reasons import FaultReason
from latbench.spec.benchmark import GROUP, KIND, BenchmarkSpec
from latbench.spec.pricing import PRICING_FIELDS, with_pricing

_QUERY = {"fieldManager": "latbench", "fieldValidation": "Strict"}
MUTABLE_FIELDS = ("cancel", "run", "rerun", *PRICING_FIELDS)
"""With each target's price. The rest of a benchmark's spec cannot change."""
_OWN_METADATA = ("name", "generateName", "labels", "annotations")


class Change(NamedTuple):
    path: str
    """The path of the collection that the body goes into."""
    body: Object
    outcome: str = "applied"
    replaces: Object | None = None
    removes_rerun: bool = False
    """Server-side apply keeps a field that another program wrote, so this takes a patch of its own."""

    @property
    def is_benchmark(self) -> bool:
        return (self.body["apiVersion"], self.body["kind"]) == (API_VERSION, KIND)


def _path_segment(text: object) -> str:
    return quote(str(text), safe="")


def _resource(api: Api, version: str, kind: str) -> tuple[str, Object]:
    prefix = "/apis/" if "/" in version else "/api/"
    root = prefix + "/".join(map(_path_segment, version.split("/", 1)))
    try:
        resources = api.call("GET", root)["resources"]
    except ApiError as error:
        if error.status != 404:
            raise
        resources = []
    for resource in resources:
        if resource["kind"] == kind and "/" not in resource["name"]:
            return root, resource
    if version.startswith(f"{GROUP}/"):
        raise CannotMeasure(
            FaultReason.NOT_INSTALLED, f"the cluster has no {kind}; `latbench doctor` says how to install it"
        )
    raise BadInput(f"the cluster has no kind {kind!r} in {version!r}; install its CRD first")


def _differing_fields(stored: Object, spec: BenchmarkSpec) -> list[str]:
    try:
        old = parse_spec(stored, new=False).model_dump()
    except BadInput:  # The API server takes some specs that the operator then refuses.
        return ["fields, which are invalid"]
    return [field for field, value in spec.model_dump(exclude=set(MUTABLE_FIELDS)).items() if old[field] != value]


def _change_to_existing(change: Change, manifest: Manifest, old: Object, again: bool, replace: bool) -> Change:
    assert manifest.spec
    repriced = with_pricing(old["spec"], change.body["spec"])
    if differing := _differing_fields(repriced, manifest.spec):
        if not replace:
            raise BadInput(
                f"{manifest.name} exists with other {', '.join(differing)}, which cannot change; give it a new"
                " name, or use --replace to delete the old one and its result"
            )
        return change._replace(outcome="replaced", replaces=old)
    is_finished = bool(status_of(old).finished_at)
    last_run = old["spec"]["run"]
    run = max(manifest.spec.run, last_run + 1 if again and is_finished else last_run)
    cancel = manifest.spec.cancel or (run == last_run and old["spec"].get("cancel", False))
    if run != last_run:
        outcome = f"starts run {run}"
    elif repriced != old["spec"]:
        outcome = "has new prices or demand, and keeps its measurements"
    elif is_finished:
        outcome = "has already finished; --again runs it again"
    else:
        outcome = "is already under way"
    # The stored spec is sent, because the API server sees a default that is written out as a change.
    body = change.body | {"spec": repriced | {"run": run, "cancel": cancel}}
    # A new run measures what the manifest asks for.
    removes_rerun = run != last_run and body["spec"].pop("rerun", None) is not None
    if run != last_run and manifest.spec.rerun:
        body["spec"]["rerun"] = change.body["spec"]["rerun"]
    return change._replace(body=body, outcome=outcome, removes_rerun=removes_rerun)


def plan(api: Api, manifest: Manifest, namespace: str, again: bool, replace: bool) -> Change:
    """What applying the manifest would do. It changes nothing, so that a faulty file is not half applied."""
    document = manifest.document
    root, resource = _resource(api, str(document["apiVersion"]), manifest.kind)
    written = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    # The rest is the cluster's own, as in the output of `kubectl get`.
    metadata = {key: written[key] for key in _OWN_METADATA if written.get(key)}
    if not metadata.keys() & {"name", "generateName"}:
        raise BadInput(f"a {manifest.kind} has no metadata.name; give it one")
    scope = f"/namespaces/{namespace}" if resource["namespaced"] else ""
    body = {key: value for key, value in document.items() if key != "status"} | {"metadata": metadata}
    change = Change(f"{root}{scope}/{resource['name']}", body)
    if change.is_benchmark:
        old = api.get(KIND, namespace, manifest.name) if "name" in metadata else None
        return _change_to_existing(change, manifest, old, again, replace) if old else change._replace(outcome="created")
    return change


def apply_change(api: Api, change: Change) -> Object:
    """Returns the object as it is now stored."""
    if change.replaces:
        # The old result goes only if the API server would take the new spec.
        metadata = change.body["metadata"] | {"name": "", "generateName": "trial-"}
        api.call("POST", change.path, change.body | {"metadata": metadata}, _QUERY | {"dryRun": "All"})
        api.delete(change.replaces)
    if change.replaces or "name" not in change.body["metadata"]:
        return api.call("POST", change.path, change.body, _QUERY)
    path = f"{change.path}/{_path_segment(change.body['metadata']['name'])}"
    if change.removes_rerun:
        api.call("PATCH", path, {"spec": {"rerun": None}}, patch_type="application/merge-patch+json")
    return api.call("PATCH", path, change.body, _QUERY | {"force": "true"}, patch_type="application/apply-patch+yaml")
