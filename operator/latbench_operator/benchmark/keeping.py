"""Starts a keeper on each node of servers that will start again. The run goes on without one that cannot be had."""

import logging

from latbench.kube.api import Api, ApiError
from latbench_operator.benchmark.children import create_child
from latbench_operator.benchmark.workloads import nodes_of
from latbench_operator.manifests.clone_volumes import makes_and_deletes_volumes
from latbench_operator.manifests.keepers import downloads_weights, keeper_pods, weights_volume
from latbench_operator.names import annotation, created_at, name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.state import is_live

_IS_DEFAULT = "storageclass.kubernetes.io/is-default-class"
log = logging.getLogger(__name__)


def _storage_class(api: Api) -> str | None:
    """The cluster's default, unless its volumes would outlast the run."""
    try:
        defaults = [each for each in api.find("StorageClass", None) if annotation(each, _IS_DEFAULT) == "true"]
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    newest = max(defaults, key=created_at, default=None)
    return name_of(newest) if newest and makes_and_deletes_volumes(newest) else None


def keep_nodes(api: Api, observation: Observation) -> None:
    """Called once the load pods run, so that a keeper never takes their room in a quota."""
    server, servers, volume = (observation.tuned or observation.target).managed, observation.own_pods("server"), None
    assert server
    if downloads_weights(servers[0], server) and (storage_class := _storage_class(api)):
        setup = setup_of(servers, list(nodes_of(api, servers).values()), server, None)
        volume = weights_volume(server, servers[0], storage_class, setup.gpu_memory_mib)
    pods = keeper_pods(observation.child_names, observation.spec, observation.settings, server, servers, volume)
    wanted = {name_of(pod): pod for pod in pods}
    for keeper in observation.own_pods("keeper"):
        # One that has ended would keep its volume, and its name from the keeper that the next trial starts.
        if not wanted.pop(name_of(keeper), None) or not is_live(keeper):
            api.delete(keeper)
    for name, pod in wanted.items():
        if refused := create_child(api, pod):
            log.warning("%s/%s: %s", observation.child_names.namespace, name, refused.message)
