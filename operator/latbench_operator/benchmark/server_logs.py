"""Reads the log of a managed server that exited before the load. A pod's status has only its last 2 KB."""

from latbench.kube.api import Api, ApiError
from latbench_operator.names import name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.state import main_container, termination

# A server with 8 GPUs logs a traceback for each.
_LIMITS = {"tailLines": 4000, "limitBytes": 2**21}


def add_server_logs(api: Api, observation: Observation) -> None:
    """Puts the log in the place of the termination message, in the observation's copy of the pod."""
    if observation.status.phase not in ("Queued", "Preparing", "Starting"):
        return
    for pod in observation.own_pods("server"):
        owners = [owner["uid"] for owner in pod["metadata"].get("ownerReferences", [])]
        if termination(pod).get("exitCode") and observation.child_names.benchmark["metadata"]["uid"] in owners:
            path = f"/api/v1/namespaces/{observation.child_names.namespace}/pods/{name_of(pod)}/log"
            query = {"container": main_container(pod)["name"], **_LIMITS}
            try:
                # The client returns a reply that is not JSON as a message.
                log = api.call("GET", path, query=query, accept="*/*")["message"]
            except (ApiError, LookupError, TypeError):
                return  # Its node may be gone, or the permission withheld. The termination message remains.
            # The kubelet answers with one line of its own if the container is gone.
            if len(log) > len(termination(pod).get("message", "")):
                termination(pod)["message"] = log
