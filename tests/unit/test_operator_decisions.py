"""The operator's caps, queue and phases, as pure functions."""

from datetime import UTC, datetime

import pytest

from latbench.driver import Progress
from latbench.errors import BadInput
from latbench.kube.channel import ControlChannel
from latbench.kube.status import BenchmarkStatus, TargetStatus
from latbench.manifest.reader import parse_spec
from latbench_operator import locks
from latbench_operator.benchmark.admission import admit
from latbench_operator.benchmark.status import unfinished_status
from latbench_operator.caps import over_other_cap
from latbench_operator.names import ChildNames
from latbench_operator.observation import Observation
from latbench_operator.settings import Limits, Settings

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def spec_of(stage, **workload):
    targets = [{"name": "t", "url": "http://llm"}]
    return parse_spec({"targets": targets, "workload": workload, "load": {"stages": [{"name": "s", **stage}]}})


def names_of(name):
    metadata = {"name": name, "namespace": "n", "uid": name, "generation": 1}
    return ChildNames({"apiVersion": "v", "kind": "k", "metadata": metadata, "spec": {"run": 1}}, "t")


def turns(count):
    return {"conversation": {"turns": count}}


@pytest.mark.parametrize(
    ("stage", "workload", "requests_per_s"),
    [
        ({"rate": 10}, turns(20), 200),
        ({"rate": 1, "rampTo": 5}, turns(4), 20),
        ({"sweep": {"rate": [5, 1]}, "workload": turns(3)}, turns(20), 15),
        ({"rate": 10}, {"mix": [{"name": "chat", **turns(11)}, {"name": "once", "weight": 9}]}, 20),
        ({"rate": 0.1}, turns(3), 0.3),
    ],
)
def test_the_rate_cap_counts_every_turn(stage, workload, requests_per_s):
    spec = spec_of(stage, **workload)
    admit(spec, Limits(rate=requests_per_s))
    with pytest.raises(BadInput, match=f"is {requests_per_s} requests/s, which is over the administrator's limit"):
        admit(spec, Limits(rate=requests_per_s * 0.99))


@pytest.mark.parametrize(
    ("stage", "limits", "words"),
    [
        ({"concurrency": 50}, {"rate": 99}, "99 requests/s"),
        ({"concurrency": 50}, {"rate": 100}, None),
        ({"rate": 90}, {"concurrency": 49}, "49 requests in flight"),
        ({"rate": 90}, {"concurrency": 50}, None),
        ({"rate": 90}, {"rate": 90}, None),
        ({"concurrency": 50}, {"rate": 1, "concurrency": 50}, None),
    ],
)
def test_a_load_whose_own_kind_has_no_cap_is_held_to_the_other(stage, limits, words):
    spec, settings = spec_of(stage), Settings(image="i", limits=limits)
    status = TargetStatus(name="t", phase="Running", progress=Progress(stage="s", sent=100, at=10))
    channel = ControlChannel(progress=Progress(stage="s", sent=300, in_flight=50, at=12))
    wait = over_other_cap(
        Observation(names_of("b"), spec, spec.targets[0], settings, NOW, status, [status], [], channel=channel)
    )
    assert words in wait.message if words else wait is None


def at_version(body, version):
    return body | {"metadata": body["metadata"] | {"resourceVersion": str(version)}}


def lock(name, version):
    return at_version(locks.new_lock(names_of(name), {"llm"}), version)


def test_a_later_write_to_a_lock_does_not_move_it_in_the_queue():
    first, second = lock("first", 9), lock("second", 10)
    first["metadata"]["annotations"] |= locks.position_patch(first)["metadata"]["annotations"]
    queue = [second, at_version(first, 99)]
    assert [locks.ahead_of(own, queue) for own in queue] == [[queue[1]], []]


def test_no_lock_passes_a_started_target_whose_own_has_no_recorded_place_or_is_gone():
    waiting, moved = lock("second", 10), lock("first", 99)
    channel_of_0_1_0 = at_version(names_of("first").child("ConfigMap", "link"), 100)
    assert locks.ahead_of(waiting, [waiting, moved, channel_of_0_1_0]) == [moved]
    channel = locks.with_resources(channel_of_0_1_0, {"llm"})
    assert locks.ahead_of(waiting, [waiting, channel]) == [channel]
    assert not locks.ahead_of(waiting, [waiting, locks.with_resources(channel, {"other"})])


@pytest.mark.parametrize(
    ("of_target", "expected"),
    [
        (["Queued", "Preparing", "Collecting", "Done"], ["Pending", "Preparing", "Preparing", "Preparing"]),
        (["Queued", "Collecting", "Done"], ["Pending", "Pending", "Pending"]),
        (["Starting", "Running", "Collecting", "Done"], ["Preparing", "Running", "Running", "Running"]),
    ],
)
def test_a_benchmark_is_running_only_once_a_target_has_been(of_target, expected):
    status, phases = BenchmarkStatus(), []
    for phase in of_target:
        status.targets = [TargetStatus(name="t", phase=phase)]
        status = unfinished_status(names_of("b").benchmark, status, NOW)
        phases.append(status.phase)
    assert phases == expected
