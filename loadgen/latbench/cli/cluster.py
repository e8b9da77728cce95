"""The options that choose a cluster, the connection to it, and the API server's errors in words for a user."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from latbench.errors import BadInput, CannotMeasure
from latbench.reasons import FaultReason

if TYPE_CHECKING:
    from latbench.kube.api import Api, ApiError
    from latbench.manifest.reader import Manifest

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_ADVICE_BY_STATUS = {
    0: "check the network, and that `kubectl get lb` works with the same context",
    401: "sign in to the cluster again",
    403: "`latbench doctor` lists the permissions that you lack",
}


@dataclass(frozen=True)
class Cluster:
    """Each field is a command-line option, spelled as in kubectl."""

    namespace: Annotated[str | None, Option("--namespace", "-n", help="The namespace. Default: the context's.")] = None
    context: Annotated[str | None, Option(help="The kubeconfig context. Default: the current one.")] = None
    kubeconfig: Annotated[
        Path | None, Option(help="The kubeconfig file. Default: $KUBECONFIG, or else ~/.kube/config.", dir_okay=False)
    ] = None

    def check_namespaces(self, manifests: list["Manifest"]) -> None:
        for manifest in manifests:
            if self.namespace and manifest.namespace and manifest.namespace != self.namespace:
                raise BadInput(f"{manifest.kind} {manifest.name} is for namespace {manifest.namespace}; leave out -n")

    @contextmanager
    def connect(self) -> Iterator[tuple["Api", str]]:
        """Gives the API and the namespace to work in. An API error inside the block becomes an error for the user."""
        from latbench.kube.api import ApiError

        api, default_namespace = _connect(str(self.kubeconfig) if self.kubeconfig else None, self.context)
        try:
            yield api, checked_name(self.namespace or default_namespace, "a namespace")
        except ApiError as error:
            raise _error_for_user(api, error) from None


def with_cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a Cluster, with an option for each of Cluster's fields."""
    options = inspect.signature(Cluster).parameters
    _, *own_parameters = inspect.signature(command).parameters.values()

    @wraps(command)
    def call(**arguments: Any) -> None:
        cluster = Cluster(**{name: arguments.pop(name) for name in options})
        command(cluster, **arguments)

    # Typer reads a command's options from its signature.
    call.__signature__ = inspect.Signature([*own_parameters, *options.values()])  # type: ignore[attr-defined]
    return call


def checked_name(name: object, what: str) -> str:
    """A name becomes part of a URL, so only a valid Kubernetes name is let through."""
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", str(name)):
        raise BadInput(f"{name!r} is not the name of {what}; names have lower-case letters, digits, '-' and '.'")
    return str(name)


def _chosen_context(kubeconfig: str | None, context: str | None) -> tuple[str, str]:
    """The name and namespace of the context that kubectl would use.

    Given several files, kubectl takes the first one's current context. The Python client would take the last one's.
    """
    import yaml

    listed = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [Path(path).expanduser() for path in listed.split(os.pathsep)]
    files = [yaml.safe_load(path.read_bytes()) or {} for path in paths if path.is_file()]
    if not files:
        raise ValueError(f"there is no {listed}")
    for file in files:
        context = context or file.get("current-context")
    for file in files:
        for named in file.get("contexts") or []:
            if named["name"] == context:
                return named["name"], named["context"].get("namespace") or "default"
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


def _error_for_user(api: "Api", error: "ApiError") -> BadInput | CannotMeasure:
    if "not declared in schema" in str(error):  # Server-side apply gives this the status 500.
        return BadInput(f"{error}; remove the field, or upgrade its CRD (see `latbench doctor`)")
    message = str(error) if error.status else f"cannot reach {api.configuration.host} ({_root_cause(error)})"
    if error.status in _ADVICE_BY_STATUS:
        message += f"; {_ADVICE_BY_STATUS[error.status]}"
    return BadInput(message) if error.status in (400, 404, 422) else CannotMeasure(FaultReason.API_ERROR, message)


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or " ".join(str(error).split())


def complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    """The benchmarks and schedules whose names begin with these letters. If there are none, the shell offers files."""
    from latbench.spec.benchmark import KIND
    from latbench.spec.schedule import SCHEDULE_KIND

    cluster = Cluster(ctx.params.get("namespace"), ctx.params.get("context"), ctx.params.get("kubeconfig"))
    names = []
    with suppress(BadInput, CannotMeasure), cluster.connect() as (api, namespace):
        for kind in (KIND, SCHEDULE_KIND):
            names += [body["metadata"]["name"] for body in api.find(kind, namespace, metadata_only=True)]
    return sorted(name for name in names if name.startswith(incomplete))
