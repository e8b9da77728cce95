"""The Kubernetes API over plain dicts, with a timeout on every call."""

import json
import math
import os
import time
from typing import Any, Self

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from latbench.spec.benchmark import GROUP, VERSION

Object = dict[str, Any]
API_VERSION = f"{GROUP}/{VERSION}"
_API_VERSIONS = {
    "ClusterRole": "rbac.authorization.k8s.io/v1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "InferenceService": "serving.kserve.io/v1beta1",
    "LatencyBenchmark": API_VERSION,
    "LatencyBenchmarkSchedule": API_VERSION,
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
    "SelfSubjectAccessReview": "authorization.k8s.io/v1",
    "StatefulSet": "apps/v1",
    "StorageClass": "storage.k8s.io/v1",
}
_IRREGULAR_PLURALS = {"NetworkPolicy": "networkpolicies", "StorageClass": "storageclasses"}
_JSON = "application/json"
_METADATA_ONLY = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_TIMEOUT_S = (5, 20)


class ApiError(Exception):
    """The API server refused a call, or, with status 0, was not reached."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_outage(self) -> bool:
        """Whether the API server was away or overloaded, so that the same call may succeed later."""
        return self.status in (0, 429, 502, 503, 504)


def api_version(kind: str) -> str:
    return _API_VERSIONS.get(kind, "v1")


def _path(kind: str, namespace: str | None, name: str = "") -> str:
    version = api_version(kind)
    root = "apis" if "/" in version else "api"
    scope = f"namespaces/{namespace}" if namespace else ""
    plural = _IRREGULAR_PLURALS.get(kind, f"{kind.lower()}s")
    return "/" + "/".join(segment for segment in (root, version, scope, plural, name) if segment)


def in_pod(kubeconfig: str | None, context: str | None) -> bool:
    """Whether to sign in as the pod's service account."""
    return "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or context or os.environ.get("KUBECONFIG"))


class Api:
    """A namespace of None means every namespace, or a kind that has none."""

    def __init__(self, configuration: client.Configuration) -> None:
        self.configuration = configuration
        self.unreachable_at = -math.inf
        """When a call last met an outage, by time.monotonic."""
        configuration.connection_pool_maxsize = 32
        configuration.retries = False  # Callers decide what is safe to repeat.
        self._client = client.ApiClient(configuration)

    @classmethod
    def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> Self:
        """Signs in as the pod's service account in a pod, and otherwise as kubectl would."""
        configuration = client.Configuration()
        if in_pod(kubeconfig, context):
            config.load_incluster_config(client_configuration=configuration)  # type: ignore[no-untyped-call]
        else:
            config.load_kube_config(kubeconfig, context, client_configuration=configuration)  # type: ignore[no-untyped-call]
        return cls(configuration)

    def call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: Object | None = None,
        accept: str = _JSON,
        patch_type: str = "application/merge-patch+json",
    ) -> Object:
        content_type = patch_type if method == "PATCH" else _JSON
        _, url, headers, _, _ = self._client.param_serialize(
            method,
            path,
            query_params=[*(query or {}).items()],
            header_params={"Accept": accept, "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(method, url, headers, body, _request_timeout=_TIMEOUT_S)
            data = response.response.data
            reply: Object = json.loads(data)
        except (HTTPError, client.ApiException) as error:
            raise self._failure(0, f"cannot reach the Kubernetes API: {error}") from error
        except ValueError:
            reply = {"message": data.decode(errors="replace")}
        if response.status >= 300:
            raise self._failure(response.status, reply.get("message", ""))
        return reply

    def _failure(self, status: int, message: str) -> ApiError:
        error = ApiError(status, message)
        if error.is_outage:
            self.unreachable_at = time.monotonic()
        return error

    def _call_or_none(self, status: int, method: str, path: str, body: Object | None = None) -> Object | None:
        """None where the API server answers with this status."""
        try:
            return self.call(method, path, body)
        except ApiError as error:
            if error.status != status:
                raise
            return None

    def get(self, kind: str, namespace: str | None, name: str) -> Object | None:
        return self._call_or_none(404, "GET", _path(kind, namespace, name))

    def find(self, kind: str, namespace: str | None, selector: str = "", metadata_only: bool = False) -> list[Object]:
        accept = _METADATA_ONLY if metadata_only else _JSON
        items = self.call("GET", _path(kind, namespace), query={"labelSelector": selector}, accept=accept)["items"]
        return [{**item, "apiVersion": api_version(kind), "kind": kind} for item in items or []]

    def create(self, body: Object) -> Object | None:
        """Returns None if the name is taken."""
        path = _path(body["kind"], body.get("metadata", {}).get("namespace"))
        return self._call_or_none(409, "POST", path, {"apiVersion": api_version(body["kind"]), **body})

    def dry_run(self, body: Object) -> Object:
        """The object as admission leaves it. Nothing is created."""
        return self.call("POST", _path(body["kind"], body["metadata"]["namespace"]), body, {"dryRun": "All"})

    def patch(self, kind: str, namespace: str | None, name: str, change: Object) -> Object:
        """A merge patch. With metadata.resourceVersion in it, a changed object gives status 409."""
        return self.call("PATCH", _path(kind, namespace, name), change)

    def replace(self, body: Object, subresource: str = "") -> Object:
        """Gives status 409 if the object has changed since it was read."""
        path = _path(body["kind"], body["metadata"].get("namespace"), body["metadata"]["name"])
        return self.call("PUT", f"{path}/{subresource}".rstrip("/"), body)

    def delete(self, body: Object, force: bool = False) -> None:
        """Deletes this object, never a later one of its name. With `force`, a pod's node is not waited for."""
        metadata = body["metadata"]
        path = _path(body["kind"], metadata.get("namespace"), metadata["name"])
        options = {"preconditions": {"uid": metadata["uid"]}, **({"gracePeriodSeconds": 0} if force else {})}
        self._call_or_none(404, "DELETE", path, options)
