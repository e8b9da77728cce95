"""Reads workloads, their pods and their nodes, and the original that a managed server is copied from."""

from collections.abc import Iterable
from dataclasses import replace

from latbench.kube.api import Api, ApiError, Object
from latbench.spec.managed import Workload
from latbench_operator.manifests.overlay import overlay
from latbench_operator.names import label, name_of
from latbench_operator.pods.endpoints import not_found
from latbench_operator.pods.original import Original, claims_of
from latbench_operator.pods.roles import LWS_NAME, group_of
from latbench_operator.pods.state import is_live, is_placed, workload
from latbench_operator.waits import Failure, Reason, Wait

MAX_GROUP_SIZE = 64
_SELECTOR_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


def find_pods(api: Api, namespace: str, labels: dict[str, str], expressions: Iterable[Object] = ()) -> list[Object]:
    terms = [f"{key}={value}" for key, value in labels.items()]
    for expression in expressions:
        values = ",".join(expression.get("values", []))
        terms.append(_SELECTOR_OPERATORS[expression["operator"]].format(key=expression["key"], values=values))
    return api.find("Pod", namespace, ",".join(terms))


def pods_of(api: Api, kind: str, body: Object) -> list[Object]:
    namespace, name = body["metadata"]["namespace"], name_of(body)
    if kind == "LeaderWorkerSet":
        return find_pods(api, namespace, {LWS_NAME: name})
    selector = body["spec"]["selector"]
    pods = find_pods(api, namespace, selector.get("matchLabels", {}), selector.get("matchExpressions", []))
    # Another workload's pods, such as a canary's, may match the selector too.
    return [pod for pod in pods if workload(pod) == (kind, name)]


def with_whole_groups(api: Api, namespace: str, pods: list[Object]) -> list[Object]:
    """Adds the rest of each LeaderWorkerSet group, as a selector usually names only the leaders."""
    groups, by_name = set(map(group_of, pods)), {name_of(pod): pod for pod in pods}
    for name in {label(pod, LWS_NAME) for pod in pods} - {""}:
        members = find_pods(api, namespace, {LWS_NAME: name})
        by_name |= {name_of(pod): pod for pod in members if group_of(pod) in groups}
    return list(by_name.values())


def _outside_namespace(api: Api, kind: str, names: Iterable[str | None]) -> dict[str, Object]:
    """By name, those that exist. An install for one namespace may have no permission to read any."""
    try:
        return {name: body for name in set(names) if name and (body := api.get(kind, None, name))}
    except ApiError as error:
        if error.status != 403:
            raise
        return {}


def nodes_of(api: Api, pods: list[Object]) -> dict[str, Object]:
    return _outside_namespace(api, "Node", (pod["spec"]["nodeName"] for pod in pods))


def _template_of(pod_name: str, template: Object, claim_templates: list[Object]) -> Object:
    """The template, with the volumes that a StatefulSet adds to its pod of this name."""
    volumes = [
        {"name": name, "persistentVolumeClaim": {"claimName": f"{name}-{pod_name}"}}
        for name in map(name_of, claim_templates)
    ]
    return overlay(template, {"metadata": {}, "spec": {"volumes": volumes}})


def _templates(kind: str, body: Object) -> list[Object]:
    """The templates of the pods of the first replica."""
    name, spec = name_of(body), body["spec"]
    if kind != "LeaderWorkerSet":
        first_pod = f"{name}-{spec.get('ordinals', {}).get('start', 0)}"
        return [_template_of(first_pod, spec["template"], spec.get("volumeClaimTemplates", []))]
    group = spec["leaderWorkerTemplate"]
    worker, claim_templates = group["workerTemplate"], group.get("volumeClaimTemplates", [])
    leader = _template_of(f"{name}-0", group.get("leaderTemplate", worker), claim_templates)
    indexes = range(1, group.get("size", 1))
    return [leader, *(_template_of(f"{name}-0-{index}", worker, claim_templates) for index in indexes)]


def _predictor(service: Object) -> Workload:
    """The Deployment that KServe makes for a predictor, or that Knative makes for its current revision."""
    status = service.get("status", {}).get("components", {}).get("predictor", {})
    revision = status.get("latestRolledoutRevision") or status.get("latestReadyRevision")
    return Workload("Deployment", f"{revision}-deployment" if revision else f"{name_of(service)}-predictor")


def _why_not_copied(wanted: Workload, spec: Object) -> Failure | None:
    if spec.get("predictor", {}).get("workerSpec"):
        message = f"{wanted} has a workerSpec, and its workers would join production; measure it as a service target"
        return Failure(Reason.INVALID_SPEC, message)
    if (size := spec.get("leaderWorkerTemplate", {}).get("size", 1)) > MAX_GROUP_SIZE:
        message = f"{wanted} has groups of {size} pods, and a copy at most {MAX_GROUP_SIZE}; use a service target"
        return Failure(Reason.INVALID_SPEC, message)
    return None


def read_original(api: Api, namespace: str, wanted: Workload) -> Original | Wait | Failure:
    """A kind whose CRD is not installed is not found, like any other missing object."""
    body = api.get(wanted.kind, namespace, wanted.name)
    if not body:
        return not_found(wanted.kind, namespace, wanted.name)
    if failure := _why_not_copied(wanted, body["spec"]):
        return failure
    if wanted.kind == "InferenceService":
        predictor = read_original(api, namespace, _predictor(body))
        return replace(predictor, workload=wanted) if isinstance(predictor, Original) else predictor
    templates = _templates(wanted.kind, body)
    pods = [pod for pod in pods_of(api, wanted.kind, body) if is_live(pod) and is_placed(pod)]
    claim_names = {name for template in templates for name in claims_of(template)}
    claims = {name: claim for name in claim_names if (claim := api.get("PersistentVolumeClaim", namespace, name))}
    class_names = (claim["spec"].get("storageClassName") for claim in claims.values())
    return Original(
        workload=wanted,
        templates=templates,
        service_name=wanted.name if wanted.kind == "LeaderWorkerSet" else body["spec"].get("serviceName"),
        pods=pods,
        nodes=nodes_of(api, pods),
        claims=claims,
        storage_classes=_outside_namespace(api, "StorageClass", class_names),
    )
