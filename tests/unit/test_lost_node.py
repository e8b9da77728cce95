"""A target's pod on a node that no longer reports. Kubernetes marks it as not ready, and evicts it minutes later."""

from datetime import UTC, datetime

import pytest

from latbench.kube.channel import ControlChannel
from latbench_operator.pods.endpoints import Endpoint
from latbench_operator.pods.replicas import follow_replicas

MARKED_AT = 1000
SILENT = {"status": "False"}
FAILS_ITS_PROBE = {"status": "False", "reason": "ContainersNotReady"}


def pod(name, **ready):
    since = {"lastTransitionTime": datetime.fromtimestamp(MARKED_AT, UTC).isoformat()}
    containers_ready = {"type": "ContainersReady", "status": str("reason" not in ready), **since}
    return {
        "metadata": {"name": name, "uid": name},
        "spec": {"containers": [{"name": "vllm"}]},
        "status": {
            "phase": "Running",
            "podIP": name,
            "conditions": [{"type": "Ready", "status": "True", **since, **ready}, containers_ready],
            "containerStatuses": [{"name": "vllm", "state": {"running": {}}}],
        },
    }


def state_after(pods, seconds, url=None):
    before = follow_replicas(Endpoint([pod("a"), pod("b")], url), 2, ControlChannel(), 0)
    return follow_replicas(Endpoint(pods, url), 2, before, MARKED_AT + seconds).target_state


def test_it_keeps_its_share_of_the_load_for_a_minute_and_is_then_lost_from_before_it_fell_silent():
    pods = [pod("a", **SILENT), pod("b")]
    waiting, lost = state_after(pods, 59), state_after(pods, 61)
    assert (list(waiting.pods), len(waiting.urls), waiting.eviction) == (["a", "b"], 2, None)
    assert (list(lost.pods), lost.eviction.pod, lost.eviction.after) == (["b"], "a", MARKED_AT - 60)


@pytest.mark.parametrize(("other", "is_lost"), [({}, True), (SILENT, False)])
def test_behind_a_service_it_is_lost_as_soon_as_other_pods_get_its_share(other, is_lost):
    assert bool(state_after([pod("a", **SILENT), pod("b", **other)], 0, "http://llm").eviction) == is_lost


def test_a_pod_that_fails_its_readiness_probe_is_not_lost():
    state = state_after([pod("a", **FAILS_ITS_PROBE), pod("b")], 600)
    assert (list(state.pods), state.eviction) == (["b"], None)
