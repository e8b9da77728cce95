"""The options that choose a cluster, as kubectl spells them, and what its refusals mean to a user."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from latbench.errors import BadInput, CannotMeasure

if TYPE_CHECKING:
    from latbench.kube.api import Api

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


def _chosen_context(kubeconfig: str | None, context: str | None) -> tuple[str, str]:
    """Its name and namespace. Of several files kubectl heeds the first with a current context, the client the last."""
    import yaml

    listed = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [Path(path).expanduser() for path in listed.split(os.pathsep)]
    files = [yaml.safe_load(path.read_bytes()) or {} for path in paths if path.is_file()]
    if not files:
        raise ValueError(f"there is no {listed}")
    context = context or next(filter(None, (file.get("current-context") for file in files)), None)
    for entry in (entry for file in files for entry in file.get("contexts") or []):
        if entry["name"] == context:
            return entry["name"], entry["context"].get("namespace") or "default"
    raise ValueError(f"it has no context {context}" if context else "it has no current context")


def _connect(kubeconfig: str | None, context: str | None) -> tuple["Api", str]:
    from latbench.kube.api import Api, in_pod

    try:
        if in_pod(kubeconfig, context):
            return Api.connect(), _POD_NAMESPACE.read_text().strip()
        context, namespace = _chosen_context(kubeconfig, context)
        return Api.connect(kubeconfig, context), namespace
    except Exception as error:  # The loader lets through whatever a malformed file causes.
        # A YAML error goes on to quote the file, tokens and all.
        why = str(error).partition("\n")[0].rstrip(".")
        raise BadInput(f"cannot use the kubeconfig: {why}; check KUBECONFIG, --kubeconfig and --context") from None


@contextmanager
def cluster(namespace: str | None, context: str | None, kubeconfig: Path | None) -> Iterator[tuple["Api", str]]:
    """The API and the namespace to work in."""
    from latbench.kube.api import ApiError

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
