"""The options that choose a cluster, as kubectl spells them, and what its refusals mean to a user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from latbench.errors import BadInput, CannotMeasure

if TYPE_CHECKING:
    from latbench.cluster.api import Api

Namespace = Annotated[str | None, Option("--namespace", "-n", help="The namespace. Default: the context's.")]
Context = Annotated[str | None, Option(help="The kubeconfig context. Default: the current one.")]
Kubeconfig = Annotated[
    Path | None, Option(help="The kubeconfig file. Default: $KUBECONFIG, or else ~/.kube/config.", dir_okay=False)
]
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CURES = {
    0: "check the network, and that `kubectl get lb` works with the same context",
    401: "sign in to the cluster again",
    403: "`latbench doctor` lists the permissions that you lack",
}


def checked_name(name: object, what: str) -> str:
    """Names become parts of a URL."""
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", str(name)):
        raise BadInput(f"{name!r} is not the name of {what}; names have lower-case letters, digits, '-' and '.'")
    return str(name)


def _connect(kubeconfig: str | None, context: str | None) -> tuple["Api", str]:
    from kubernetes.config.kube_config import KUBE_CONFIG_DEFAULT_LOCATION, KubeConfigMerger

    from latbench.cluster.api import Api, in_pod

    try:
        api = Api.connect(kubeconfig, context)
        if in_pod(kubeconfig, context):
            return api, _POD_NAMESPACE.read_text().strip()
        # Not list_kube_config_contexts, which needs a current context even when another is chosen.
        merged = KubeConfigMerger(kubeconfig or KUBE_CONFIG_DEFAULT_LOCATION).config  # type: ignore[no-untyped-call]
        chosen = merged["contexts"].get_with_name(context or merged["current-context"])
        return api, chosen["context"].safe_get("namespace") or "default"
    except Exception as error:  # The loader lets through whatever a malformed file causes.
        # A YAML error goes on to quote the file, tokens and all.
        why = str(error).partition("\n")[0].rstrip(".")
        raise BadInput(f"cannot use the kubeconfig: {why}; check KUBECONFIG, --kubeconfig and --context") from None


@contextmanager
def cluster(namespace: str | None, context: str | None, kubeconfig: Path | None) -> Iterator[tuple["Api", str]]:
    """The API and the namespace to work in."""
    from latbench.cluster.api import ApiError

    api, default = _connect(str(kubeconfig) if kubeconfig else None, context)
    try:
        yield api, checked_name(namespace or default, "a namespace")
    except ApiError as error:
        if "not declared in schema" in str(error):  # Server-side apply gives this the status 500.
            raise BadInput(f"{error}; remove the field, or upgrade its CRD (see `latbench doctor`)") from None
        why = str(error) if error.status else f"cannot reach {api.configuration.host} ({_root_cause(error)})"
        message = "; ".join(filter(None, [why, _CURES.get(error.status)]))
        raise BadInput(message) if error.status in (400, 404, 422) else CannotMeasure("ApiError", message) from None


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or " ".join(str(error).split())


def complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    """The benchmarks and schedules in the namespace. With none, the shell offers files."""
    from latbench.spec.benchmark import KIND
    from latbench.spec.schedule import SCHEDULE_KIND

    options = ctx.params.get("namespace"), ctx.params.get("context"), ctx.params.get("kubeconfig")
    with suppress(BadInput, CannotMeasure), cluster(*options) as (api, namespace):
        found = (body for kind in (KIND, SCHEDULE_KIND) for body in api.find(kind, namespace, metadata_only=True))
        return sorted(name for body in found if (name := body["metadata"]["name"]).startswith(incomplete))
    return []
