"""Makes the operator wait while the cluster's CRDs are older than it, as `helm upgrade` alone leaves them.

The API server drops the fields that a CRD lacks, with no error, and so would lose parts of every status.
"""

import logging
from collections.abc import Iterator
from time import sleep

from latbench.kube.api import API_VERSION, Api, ApiError, Object
from latbench_operator.generate.crds import definitions

_APPLY_CRDS = "helm show crds CHART | kubectl apply --server-side --force-conflicts --field-manager=helm -f -"
log = logging.getLogger(__name__)


def _missing_fields(wanted: Object, served: Object, path: str) -> Iterator[str]:
    """The fields and values that the served schema lacks. It may have more, as after a rollback."""
    if "enum" in served:
        yield from (f"{path}={value}" for value in wanted.get("enum", []) if value not in served["enum"])
    for key in ("items", "additionalProperties"):
        if key in wanted:
            yield from _missing_fields(wanted[key], served.get(key, {}), path)
    for name, field in wanted.get("properties", {}).items():
        if name in served.get("properties", {}):
            yield from _missing_fields(field, served["properties"][name], f"{path}.{name}")
        else:
            yield f"{path}.{name}"


def _obstacle(api: Api) -> str | None:
    try:
        # Anyone who is signed in may read this, whereas reading a CRD takes a ClusterRole.
        schemas = api.call("GET", f"/openapi/v3/apis/{API_VERSION}")["components"]["schemas"]
    except ApiError as error:
        return f"the CRDs are not installed; run: {_APPLY_CRDS}" if error.status == 404 else str(error)
    served = {name.rpartition(".")[2]: schema for name, schema in schemas.items()}
    missing: list[str] = []
    for spec in (crd["spec"] for crd in definitions()):
        kind = spec["names"]["kind"]
        missing += _missing_fields(spec["versions"][0]["schema"]["openAPIV3Schema"], served.get(kind, {}), kind)
    return f"the CRDs are older than it, and lack {', '.join(missing[:5])}; run: {_APPLY_CRDS}" if missing else None


def await_crds(api: Api) -> None:
    logged = None
    while obstacle := _obstacle(api):
        if obstacle != logged:
            log.error("The operator waits: %s", obstacle)
            logged = obstacle
        sleep(1)
