"""Holds the operator back while the cluster's CRDs are older than it, as they are after a bare `helm upgrade`.

The API server drops the fields that a CRD lacks, with no error, and so would lose parts of every status.
"""

import logging
from collections.abc import Iterator
from time import sleep

from latbench.kube.api import API_VERSION, Api, ApiError, Object
from latbench_operator.generate.crds import definitions

_CURE = "helm show crds CHART | kubectl apply --server-side --force-conflicts --field-manager=helm -f -"
log = logging.getLogger(__name__)


def _lacking(wanted: Object, served: Object, path: str) -> Iterator[str]:
    """A newer CRD, which has more, is fine: it comes first in an upgrade, and stays after a rollback."""
    if "enum" in served:
        yield from (f"{path}={value}" for value in wanted.get("enum", []) if value not in served["enum"])
    for key in ("items", "additionalProperties"):
        if key in wanted:
            yield from _lacking(wanted[key], served.get(key, {}), path)
    for name, field in wanted.get("properties", {}).items():
        if name in served.get("properties", {}):
            yield from _lacking(field, served["properties"][name], f"{path}.{name}")
        else:
            yield f"{path}.{name}"


def _obstacle(api: Api) -> str | None:
    try:
        # Anyone who is signed in may read this, whereas reading a CRD takes a ClusterRole.
        schemas = api.call("GET", f"/openapi/v3/apis/{API_VERSION}")["components"]["schemas"]
    except ApiError as error:
        return f"the CRDs are not installed; run: {_CURE}" if error.status == 404 else str(error)
    served = {name.rpartition(".")[2]: schema for name, schema in schemas.items()}
    lacking: list[str] = []
    for spec in (crd["spec"] for crd in definitions()):
        kind = spec["names"]["kind"]
        lacking += _lacking(spec["versions"][0]["schema"]["openAPIV3Schema"], served.get(kind, {}), kind)
    return f"the CRDs are older than it, and lack {', '.join(lacking[:5])}; run: {_CURE}" if lacking else None


def await_crds(api: Api) -> None:
    told = None
    while obstacle := _obstacle(api):
        if obstacle != told:
            log.error("The operator waits: %s", told := obstacle)
        sleep(1)
