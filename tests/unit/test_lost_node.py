"""A pod on a node that no longer reports. Kubernetes marks it as not ready, and evicts it minutes later."""

from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

from latbench.kube.channel import ControlChannel
from latbench.kube.status import BenchmarkStatus
from latbench_operator.benchmark.archive import _advance_upload
from latbench_operator.benchmark.children import clean_up
from latbench_operator.pods.endpoints import Endpoint
from latbench_operator.pods.replicas import follow_replicas
from latbench_operator.settings import Settings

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


BEGAN = datetime(2026, 1, 1, tzinfo=UTC)


def upload_after(seconds, **metadata):
    """Returns what it waits for, and the API's calls."""
    api, archiver = Mock(), pod("archiver")
    archiver["metadata"] |= {"labels": {"latbench.dev/component": "archiver"}, **metadata}
    archiver["status"] = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "message": "no node"}]}
    return _advance_upload(api, {}, [archiver], Settings(image="i"), BEGAN, BEGAN + timedelta(seconds=seconds)), api


@pytest.mark.parametrize(("overdue_s", "force"), [(29, False), (31, True)])
def test_an_archiver_that_its_node_never_removes_makes_way_for_another(overdue_s, force):
    _, api = upload_after(overdue_s, deletionTimestamp=BEGAN.isoformat())
    assert api.delete.call_args.kwargs == {"force": force}


def test_an_archiver_that_replaces_a_lost_one_has_the_whole_time_to_find_a_node():
    wait, _ = upload_after(400, creationTimestamp=(BEGAN + timedelta(seconds=390)).isoformat())
    assert (wait.reason, wait.timeout_s) == ("Unschedulable", 390 + 300)


@pytest.mark.parametrize(("ready", "labels", "calls"), [(SILENT, ["claim"], 1), ({}, ["claim"], 0), (SILENT, [], 0)])
def test_an_evicted_pod_that_would_draw_the_archiver_to_its_lost_node_is_removed(ready, labels, calls):
    api, coordinator = Mock(), pod("coordinator", **ready) | {"kind": "Pod"}
    coordinator["metadata"]["labels"] = {f"latbench.dev/{name}": "x" for name in labels}
    coordinator["metadata"]["deletionTimestamp"] = BEGAN.isoformat()
    clean_up(api, [coordinator], None, BenchmarkStatus(), BEGAN + timedelta(seconds=1))
    assert [call.kwargs for call in api.delete.call_args_list] == [{"force": True}] * calls
