"""Starts the operator: `python -m latbench_operator`."""

import logging
import os
import sys

import kopf

from latbench.kube.api import Api
from latbench_operator.controller.crd_check import await_crds
from latbench_operator.controller.handlers import kopf_settings, register_handlers
from latbench_operator.controller.work_queue import finish_passes
from latbench_operator.metrics import Metrics
from latbench_operator.pods.state import base_url
from latbench_operator.settings import settings_from_environment


def main() -> None:
    # The API server admits 10,000 levels of nesting. One such resource would end the watch before it can be refused.
    sys.setrecursionlimit(50_000)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("latbench_operator").setLevel(logging.INFO)
    pod_ip = os.environ.get("POD_IP", "")
    settings = settings_from_environment().model_copy(update={"is_ipv6": ":" in pod_ip})
    api, metrics = Api.connect(), Metrics()
    await_crds(api)
    register_handlers(api, settings, metrics)
    if metrics_address := os.environ.get("LATBENCH_METRICS_ADDRESS"):
        # The chart cannot know the cluster's address family, so it gives only the port.
        every_address = "::" if settings.is_ipv6 else "0.0.0.0"
        metrics.serve(every_address + metrics_address if metrics_address.startswith(":") else metrics_address)
    try:
        kopf.run(
            settings=kopf_settings(),
            standalone=True,
            clusterwide=not settings.namespace,
            namespaces=[settings.namespace] if settings.namespace else [],
            liveness_endpoint=f"{base_url('http', pod_ip, 8080)}/healthz" if pod_ip else None,
        )
    finally:
        finish_passes()


if __name__ == "__main__":
    main()
