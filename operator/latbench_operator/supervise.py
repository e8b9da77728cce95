"""The next step for a target whose load pods are up: let the load begin, and see it to its end."""

from dataclasses import replace

from latbench.driver import Eviction
from latbench.kube.channel import Link
from latbench_operator.benchmark.caps import over_other_cap
from latbench_operator.benchmark.observe import View
from latbench_operator.pods import diagnosis
from latbench_operator.pods.diagnosis import Wait
from latbench_operator.pods.endpoints import TARGET_READY_S, Endpoint, unready
from latbench_operator.pods.replicas import follow
from latbench_operator.pods.setup import setup_of
from latbench_operator.pods.state import is_live, is_ready, termination
from latbench_operator.step import Step, fail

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


def _lost_coordinator(view: View) -> Wait | None:
    coordinators = view.family.own(view.pods, "coordinator")
    return diagnosis.ending(coordinators[0]) if coordinators else COORDINATOR_DELETED


def _lost_worker(view: View) -> Wait | None:
    workers = view.family.own(view.pods, "worker")
    for pod in workers:
        if (end := diagnosis.ending(pod)) and termination(pod).get("exitCode") != 0:
            return end
    if view.link.assignment and len(workers) < view.link.assignment.workers:
        if (reason := view.status.reason or "").startswith("Worker"):  # Its pod told more while it was there.
            return Wait(reason, view.status.message or "", 0)
        return Wait("WorkerLost", "a worker's pod was deleted", 0)
    return None


def lost_server(view: View) -> Wait | None:
    """Of a managed server, before the load. From then on the stages tell of it."""
    servers = view.family.own(view.pods, "server")
    if view.target.vllm and len(servers) < view.target.vllm.replicas:
        return SERVER_DELETED
    return next(filter(None, map(diagnosis.ending, servers)), None)


def _news(view: View) -> Link:
    """What the coordinator should know now, and our notes."""
    endpoint = view.endpoint if isinstance(view.endpoint, Endpoint) else Endpoint()
    news = follow(endpoint, view.wanted_replicas, view.link, view.looked_at)
    if news.surroundings:
        news.surroundings.cancel = view.spec.cancel
    if not view.link.setup:
        news.setup = setup_of(list(filter(is_ready, endpoint.pods)), view.nodes, view.target.vllm)
    return news


def _under_load(view: View, eviction: Eviction | None) -> Step:
    lost = _lost_worker(view)
    if eviction and not lost:
        lost = Wait(eviction.problem().kind, eviction.problem().message, 0)
    if view.link.finished:
        return Step("Collecting", fault=lost.fault() if lost else None)
    if end := _lost_coordinator(view):
        return Step("Collecting") if view.spec.cancel else fail(end)
    if view.spec.cancel:
        return Step("Running", Wait("Cancelling", "waiting for the load to stop", WIND_DOWN_S))
    if lost:
        return Step("Running", replace(lost, patience_s=WIND_DOWN_S))
    if excess := over_other_cap(view):
        return Step("Running", excess)
    # A claim takes a moment in any run, so the wait is named only once it is odd.
    is_odd = view.status.reason == _UNCLAIMED.reason or (not view.status.reason and view.age_s > CLAIM_S / 4)
    if view.link.surroundings and not view.link.claim and is_odd:
        return Step("Running", _UNCLAIMED)
    return Step("Running")


def _hold(view: View) -> Step | None:
    """The last look before the first request. None lets the load begin."""
    if view.spec.cancel:
        return Step("Collecting")
    if end := lost_server(view) or _lost_coordinator(view) or _lost_worker(view):
        return fail(end)
    if wait := unready(view.endpoint):
        return Step("Running", wait)
    live, ready = sum(map(is_live, view.target_pods)), sum(map(is_ready, view.target_pods))
    if ready < live and not (view.status.reason == "LateReplicas" and view.age_s > LATE_REPLICAS_S):
        return Step("Running", Wait("LateReplicas", f"{ready} of its {live} pods are ready", TARGET_READY_S))
    return None


def supervise(view: View) -> Step:
    if not view.link_map:
        return fail(Wait("LinkLost", f"ConfigMap {view.family.name('link')} was deleted", 0))
    if not view.link.surroundings and (step := _hold(view)):
        return step
    news = _news(view)
    step = _under_load(view, news.surroundings.eviction if news.surroundings else None)
    changed = any(getattr(news, key) != getattr(view.link, key) for key in news.model_fields_set)
    if step.phase == "Running" and not view.family.own(view.config_maps, "measurements"):
        # The coordinator may not create it, and its next save holds all that was measured.
        step = replace(step, create=[view.family.child("ConfigMap", "measurements")])
    return replace(step, tell=news) if changed else step
