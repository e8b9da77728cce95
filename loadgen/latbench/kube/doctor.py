"""The checks of an installation, made through the Kubernetes API alone."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic.alias_generators import to_camel

from latbench import __version__
from latbench.engines import engines_with_metrics
from latbench.kube.api import Api, ApiError, Object
from latbench.kube.gpus import GPU_PRODUCT_LABELS, gpu_counts
from latbench.result.formatting import counted
from latbench.server_metrics.gpu import GPU_METRIC_NAMES
from latbench.server_metrics.series import NAMES_BY_SIGNAL
from latbench.spec.base import Model
from latbench.spec.benchmark import GROUP, KIND, BenchmarkSpec
from latbench.spec.schedule import SCHEDULE_KIND, ScheduleSpec

_INSTALL = "helm upgrade --install latbench charts/latbench-operator -n latbench --create-namespace"
_UPGRADE_CRDS = "kubectl apply --server-side --force-conflicts -f crds/ (Helm never upgrades CRDs)"
_BENCHMARKS, _SCHEDULES = f"latencybenchmarks.{GROUP}", f"latencybenchmarkschedules.{GROUP}"
USER_RIGHTS = {_BENCHMARKS: "get create patch", _SCHEDULES: "get", "configmaps": "get"}
OPERATOR_RIGHTS = {
    _BENCHMARKS: "get list watch create patch delete",
    _SCHEDULES: "get list watch",
    f"{_BENCHMARKS}/status": "update",
    f"{_SCHEDULES}/status": "update",
    "pods": "list watch create delete",
    "configmaps": "get list watch create patch delete",
    "events": "create",
    "resourcequotas": "list",
    "persistentvolumeclaims": "get",
    "services": "get",
    "deployments.apps": "get",
    "statefulsets.apps": "get",
    "leaderworkersets.leaderworkerset.x-k8s.io": "get",
    "inferenceservices.serving.kserve.io": "get",
    "serviceaccounts": "create",
    "roles.rbac.authorization.k8s.io": "create",
    "rolebindings.rbac.authorization.k8s.io": "create",
}
_NETWORK_POLICY_RIGHTS = {"networkpolicies.networking.k8s.io": "create"}


class Finding(NamedTuple):
    state: Literal["ok", "warn", "fail", "unknown"]
    """Fail: no benchmark can run. Warn: one can, with something missing."""
    found: str
    fix: str = ""


def _absent_fields(crd: Object, spec: type[Model]) -> list[str]:
    """The fields that the CRD lacks. Its version cannot show them, as builds between releases share one."""
    known = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    return [field for field in map(to_camel, spec.model_fields) if field not in known]


def _crds(api: Api, operator: Object | None) -> Iterator[Finding]:
    wanted = operator["metadata"]["labels"].get("app.kubernetes.io/version") if operator else __version__
    for kind, name, spec in ((KIND, _BENCHMARKS, BenchmarkSpec), (SCHEDULE_KIND, _SCHEDULES, ScheduleSpec)):
        if not (crd := api.get("CustomResourceDefinition", None, name)):
            yield Finding("fail", f"{kind} is missing", _UPGRADE_CRDS)
        elif (version := crd["metadata"].get("labels", {}).get("app.kubernetes.io/version")) != wanted:
            yield Finding("fail" if operator else "warn", f"{kind} is version {version}, not {wanted}", _UPGRADE_CRDS)
        elif version != __version__:
            yield Finding("warn", f"{kind} is version {version}; this command is {__version__}", f"install {version}")
        elif absent := _absent_fields(crd, spec):
            yield Finding("fail", f"{kind} lacks the fields {', '.join(absent)}", _UPGRADE_CRDS)
        else:
            yield Finding("ok", f"{kind} {version}")


def _settings(operator: Object) -> Object:
    containers = operator["spec"]["template"]["spec"]["containers"]
    variables = {item["name"]: item.get("value") for container in containers for item in container.get("env", [])}
    settings: Object = json.loads(variables.get("LATBENCH_SETTINGS") or "{}")
    return settings


def _operators(api: Api, namespace: str) -> list[Object]:
    """The operators' Deployments that serve the namespace."""
    found = api.find("Deployment", None, "app.kubernetes.io/name=latbench-operator")
    return [operator for operator in found if _settings(operator).get("namespace") in (None, "", namespace)]


def operator_settings(api: Api, namespace: str) -> Object | None:
    """The settings of the operator that serves the namespace. None if there is none, or if it may not be read."""
    try:
        return next(map(_settings, _operators(api, namespace)), None)
    except ApiError:
        return None


def _operator(api: Api, namespace: str) -> Iterator[Finding]:
    operators = _operators(api, namespace)
    if not operators:
        yield Finding("fail", f"none serves namespace {namespace}", f"{_INSTALL}, with watchNamespace empty or this")
    if len(operators) > 1:
        yield Finding("warn", f"{len(operators)} serve namespace {namespace}", "uninstall all but one")
    for operator in operators:
        operator_namespace, name = operator["metadata"]["namespace"], operator["metadata"]["name"]
        if operator["status"].get("readyReplicas"):
            yield Finding("ok", f"{operator_namespace}/{name} is ready, with image {_settings(operator).get('image')}")
        else:
            command = f"kubectl describe pods -n {operator_namespace} -l app.kubernetes.io/name=latbench-operator"
            yield Finding("fail", f"{operator_namespace}/{name} has no ready pod", f"`{command}` says why")


def _missing_rights(api: Api, namespace: str, rights: dict[str, str], subject: Object) -> str:
    """In words. An empty subject stands for whoever runs the command."""

    def allowed(verb: str, target: str) -> bool:
        name, _, subresource = target.partition("/")
        resource, _, group = name.partition(".")
        request = {
            "namespace": namespace,
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": subresource,
        }
        review = "subjectaccessreviews" if subject else "selfsubjectaccessreviews"
        path = f"/apis/authorization.k8s.io/v1/{review}"
        return bool(api.call("POST", path, {"spec": {"resourceAttributes": request, **subject}})["status"]["allowed"])

    denied = {target: [verb for verb in verbs.split() if not allowed(verb, target)] for target, verbs in rights.items()}
    return "; ".join(f"{', '.join(verbs)} {target}" for target, verbs in denied.items() if verbs)


def _permissions(api: Api, namespace: str, operator: Object | None) -> Iterator[Finding]:
    if missing := _missing_rights(api, namespace, USER_RIGHTS, {}):
        fix = f"ask for: kubectl create rolebinding NAME -n {namespace} --clusterrole edit --user YOU"
        yield Finding("fail", f"in {namespace}, you cannot {missing}", fix)
    else:
        yield Finding("ok", f"you can run benchmarks in {namespace} and read their results")
    if not operator:
        return
    operator_namespace = operator["metadata"]["namespace"]
    account = operator["spec"]["template"]["spec"].get("serviceAccountName")
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{operator_namespace}"]
    subject = {"user": f"system:serviceaccount:{operator_namespace}:{account}", "groups": groups}
    rights = OPERATOR_RIGHTS | (_NETWORK_POLICY_RIGHTS if _settings(operator).get("networkPolicy") else {})
    if missing := _missing_rights(api, namespace, rights, subject):
        yield Finding("fail", f"in {namespace}, the operator cannot {missing}", "`helm upgrade` restores its roles")
    elif _missing_rights(api, "", {"nodes": "get"}, subject):
        yield Finding("warn", "the operator cannot get nodes, so results name no GPU", "set rbac.readNodes to true")
    else:
        yield Finding("ok", "the operator has all that it needs")


def _proxy_path(api: Api, url: str, operator_namespace: str) -> str | None:
    """The path at which the API server forwards queries to the URL. None unless the URL names a Service."""
    parts = urlsplit(url)
    match = re.fullmatch(r"([-a-z0-9]+)(?:\.([-a-z0-9]+)(\.svc(?:\..*)?)?)?", parts.hostname or "")
    if not match:
        return None
    name, namespace, svc_suffix = match.groups()
    # Without .svc, a name with one dot may also be a host outside the cluster.
    if namespace and not svc_suffix and not api.get("Namespace", None, namespace):
        return None
    port = parts.port or (443 if parts.scheme == "https" else 80)
    service = f"/api/v1/namespaces/{namespace or operator_namespace}/services/{parts.scheme}:{name}:{port}"
    return f"{service}/proxy{parts.path.rstrip('/')}/api/v1/query"


def _any_of(names: list[str], matchers: str = "") -> str:
    """Google's Prometheus refuses a pattern for the name."""
    return " or ".join(f"{name}{{{matchers}}}" for name in names)


def _series_findings(count: Callable[[str], int]) -> Iterator[Finding]:
    running = NAMES_BY_SIGNAL["running"]
    labelled = _any_of(running, 'namespace!="",pod!=""')
    if pods := count(f"count by (namespace, pod) ({labelled})"):
        yield Finding("ok", f"server series from {counted(pods, 'pod')}")
    elif count(_any_of(running)):
        yield Finding("warn", "its server series lack a namespace or pod label", "scrape them with a PodMonitor")
    else:
        fix = "if a server is running, scrape its /metrics with a PodMonitor"
        yield Finding("warn", f"no series of {engines_with_metrics()}", fix)
    if any(count(_any_of(GPU_METRIC_NAMES, pod)) for pod in ('exported_pod!=""', 'pod!="",pod!~".*dcgm.*"')):
        yield Finding("ok", "DCGM series that name the pods on the GPUs")
    elif count(_any_of(GPU_METRIC_NAMES)):
        fix = (
            "if a pod holds a GPU, set DCGM_EXPORTER_KUBERNETES=true on the exporter,"
            " and on GKE also DCGM_EXPORTER_KUBERNETES_GPU_ID_TYPE=device-name"
        )
        yield Finding("warn", "no DCGM series names a pod on a GPU", fix)
    else:
        yield Finding("warn", "no DCGM series, so results have no GPU use or power", "scrape NVIDIA's DCGM exporter")


def _prometheus(api: Api, operator: Object | None) -> Iterator[Finding]:
    if not operator:
        yield Finding("unknown", "its address is a setting of the operator")
        return
    if not (settings := _settings(operator).get("prometheus")):
        yield Finding("warn", "none is set, so results have no GPU use or power", "set the Helm value prometheus.url")
        return
    path = _proxy_path(api, settings["url"], operator["metadata"]["namespace"])
    if not path or any(map(settings.get, ("bearerTokenFile", "username", "tenant"))) or "@" in settings["url"]:
        why = "needs credentials or a tenant" if path else "is not a Service"
        yield Finding("unknown", f"it {why}, so only the operator can ask it", "a result says if it was not used")
        return

    def count(series: str) -> int:
        rows = api.call("GET", path, query={"query": f"count({series})"})["data"]["result"]
        return int(rows[0]["value"][1]) if rows else 0

    try:
        findings = list(_series_findings(count))
    except (ApiError, LookupError) as error:
        if isinstance(error, ApiError) and error.status == 403:
            raise
        why = str(error) if isinstance(error, ApiError) else "it is not Prometheus"
        fix = "check prometheus.url, and any network policy between the API server and it"
        yield Finding("warn", f"no answer from {settings['url']}: {why}", fix)
        return
    yield Finding("ok", f"{settings['url']} answers")
    yield from findings


def _gpu_pools(api: Api) -> Iterator[Finding]:
    pools: dict[str, list[int]] = {}
    nodes_without_gpus = 0
    for node in api.find("Node", None):
        labels, resources = node["metadata"].get("labels", {}), node["status"].get("allocatable", {})
        gpus = sum(gpu_counts(resources).values())
        selector = next((f"{key}={labels[key]}" for key in GPU_PRODUCT_LABELS if key in labels), "")
        if gpus or selector:
            pools.setdefault(selector, []).append(gpus)
        else:
            nodes_without_gpus += 1
    for selector, gpus_by_node in sorted(pools.items()):
        size = f"{counted(sum(gpus_by_node), 'GPU')} on {counted(len(gpus_by_node), 'node')}"
        if not selector:
            yield Finding("warn", f"{size} with no label for the product", "install NVIDIA's GPU Feature Discovery")
        elif not sum(gpus_by_node):
            yield Finding("warn", f"{selector}: {size}", "check the device plugin on those nodes")
        else:
            yield Finding("ok", f"{selector}: {size}")
    if not pools:
        yield Finding("warn", "none found", "managed servers need one, unless an autoscaler adds it on demand")
    elif not nodes_without_gpus:
        fix = "add a node without GPUs, or set a node affinity in loadPods.podTemplate"
        yield Finding("warn", "every node has GPUs, and load pods stay off those", fix)


def examine(api: Api, namespace: str) -> Iterator[tuple[str, Finding]]:
    """Findings by topic. Raises ApiError only if the API server is of no use at all."""
    api.call("GET", "/api")
    version = api.call("GET", "/version")["gitVersion"]
    yield "Cluster", Finding("ok", f"Kubernetes {version} at {api.configuration.host}")
    try:
        operator = next(iter(_operators(api, namespace)), None)
    except ApiError:
        operator = None  # Its own check says why.
    checks = {
        "CRDs": partial(_crds, api, operator),
        "Operator": partial(_operator, api, namespace),
        "Permissions": partial(_permissions, api, namespace, operator),
        "Prometheus": partial(_prometheus, api, operator),
        "GPU pools": partial(_gpu_pools, api),
    }
    for topic, check in checks.items():
        try:
            for finding in check():
                yield topic, finding
        except ApiError as error:
            fix = "a cluster administrator can run this check" if error.status == 403 else "try again"
            yield topic, Finding("unknown", str(error), fix)
