"""The next step for a target whose load pods are up: let the load begin, and see it to its end."""

from dataclasses import replace

from latbench.driver import Eviction
from latbench.kube.channel import ControlChannel
from latbench_operator.benchmark.caps import over_other_cap
from latbench_operator.benchmark.observe import Observation
from latbench_operator.pods import diagnosis
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import TARGET_READY_S, Endpoint, unready
from latbench_operator.pods.replicas import follow
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.state import is_live, is_ready, termination
from latbench_operator.step import Decision, fail

LATE_REPLICAS_S = 60
CLAIM_S = 60
# How long the coordinator gets to save what it has, after a cancel or the loss of a pod.
WIND_DOWN_S = 20
COORDINATOR_DELETED = Wait("CoordinatorLost", "the coordinator's pod was deleted", 0)
SERVER_DELETED = Wait("ServerLost", "a server's pod was deleted", 0)
_UNCLAIMED = Wait(
    "ApiUnreachable",
    "the coordinator has not reached the Kubernetes API; allow that hop in any NetworkPolicy or mesh",
    CLAIM_S,
)


def _lost_coordinator(observation: Observation) -> Wait | None:
    coordinators = observation.child_names.own(observation.pods, "coordinator")
    return diagnosis.pod_failure(coordinators[0]) if coordinators else COORDINATOR_DELETED


def _lost_worker(observation: Observation) -> Wait | None:
    workers = observation.child_names.own(observation.pods, "worker")
    for pod in workers:
        if (end := diagnosis.pod_failure(pod)) and termination(pod).get("exitCode") != 0:
            return end
    if observation.link.assignment and len(workers) < observation.link.assignment.workers:
        if (reason := observation.status.reason or "").startswith("Worker"):  # Its pod told more while it was there.
            return Wait(reason, observation.status.message or "", 0)
        return Wait("WorkerLost", "a worker's pod was deleted", 0)
    return None


def lost_server(observation: Observation) -> Wait | None:
    """Of a managed server, before the load. From then on the stages tell of it."""
    servers = observation.child_names.own(observation.pods, "server")
    if observation.target.vllm and len(servers) < observation.target.vllm.replicas:
        return SERVER_DELETED
    return next(filter(None, map(diagnosis.pod_failure, servers)), None)


def _news(observation: Observation) -> ControlChannel:
    """What the coordinator should know now, and our notes."""
    endpoint = observation.endpoint if isinstance(observation.endpoint, Endpoint) else Endpoint()
    news = follow(endpoint, observation.wanted_replicas, observation.link, observation.looked_at)
    if news.surroundings:
        news.surroundings.cancel = observation.spec.cancel
    if not observation.link.setup:
        news.setup = setup_of(list(filter(is_ready, endpoint.pods)), observation.nodes, observation.target.vllm)
    return news


def _under_load(observation: Observation, eviction: Eviction | None) -> Decision:
    lost = _lost_worker(observation)
    if eviction and not lost:
        lost = Wait(eviction.problem().kind, eviction.problem().message, 0)
    if observation.link.finished:
        return Decision("Collecting", fault=lost.fault() if lost else None)
    if end := _lost_coordinator(observation):
        return Decision("Collecting") if observation.spec.cancel else fail(end)
    if observation.spec.cancel:
        return Decision("Running", Wait("Cancelling", "waiting for the load to stop", WIND_DOWN_S))
    if lost:
        return Decision("Running", replace(lost, timeout_s=WIND_DOWN_S))
    if excess := over_other_cap(observation):
        return Decision("Running", excess)
    # A claim takes a moment in any run, so the wait is named only once it is odd.
    is_odd = observation.status.reason == _UNCLAIMED.reason or (
        not observation.status.reason and observation.age_s > CLAIM_S / 4
    )
    if observation.link.surroundings and not observation.link.claim and is_odd:
        return Decision("Running", _UNCLAIMED)
    return Decision("Running")


def _hold(observation: Observation) -> Decision | None:
    """The last look before the first request. None lets the load begin."""
    if observation.spec.cancel:
        return Decision("Collecting")
    if end := lost_server(observation) or _lost_coordinator(observation) or _lost_worker(observation):
        return fail(end)
    if wait := unready(observation.endpoint):
        return Decision("Running", wait)
    live, ready = sum(map(is_live, observation.target_pods)), sum(map(is_ready, observation.target_pods))
    if ready < live and not (observation.status.reason == "LateReplicas" and observation.age_s > LATE_REPLICAS_S):
        return Decision("Running", Wait("LateReplicas", f"{ready} of its {live} pods are ready", TARGET_READY_S))
    return None


def supervise(observation: Observation) -> Decision:
    if not observation.channel_config_map:
        return fail(Wait("LinkLost", f"ConfigMap {observation.child_names.name('link')} was deleted", 0))
    if not observation.link.surroundings and (decision := _hold(observation)):
        return decision
    news = _news(observation)
    decision = _under_load(observation, news.surroundings.eviction if news.surroundings else None)
    changed = any(getattr(news, key) != getattr(observation.link, key) for key in news.model_fields_set)
    if decision.phase == "Running" and not observation.child_names.own(observation.config_maps, "measurements"):
        # The coordinator may not create it, and its next save holds all that was measured.
        decision = replace(decision, create=[observation.child_names.child("ConfigMap", "measurements")])
    return replace(decision, channel_patch=news) if changed else decision
