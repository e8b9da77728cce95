"""Each transition of a target's phase, from an observation to a decision, with no API server."""

from datetime import UTC, datetime, timedelta
from typing import get_args

import pytest

from latbench.driver import Measurements, Progress, Repeat, TargetState
from latbench.kube.channel import ControlChannel, Replica
from latbench.kube.status import TargetPhase, TargetStatus
from latbench.manifest.reader import parse_spec
from latbench.result.run import Fault, TargetResult
from latbench.result.spend import Spend
from latbench.spec.budget import Budget
from latbench.spec.managed import Workload
from latbench_operator import locks
from latbench_operator.benchmark.children import refusal
from latbench_operator.manifests.load_pods import run_config
from latbench_operator.names import COMPONENT, ChildNames, label, name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.endpoints import Endpoint, not_found
from latbench_operator.pods.original import Original
from latbench_operator.settings import Settings
from latbench_operator.state_machine.phases import PHASES, keeps_child, next_step
from latbench_operator.state_machine.statuses import repeat_status, requeue_after_s, status_after
from latbench_operator.waits import Failure, Reason, Wait
from support.stage_hand import LIVE, stage

NOW = datetime(2026, 1, 1, tzinfo=UTC)
URL = {"url": "http://llm"}
MANAGED = {"vllm": {"model": "m"}}
TWO_SERVERS = {"vllm": {"model": "m", "replicas": 2}}


def names_of(benchmark, target="t"):
    metadata = {"name": benchmark, "namespace": "n", "uid": benchmark, "generation": 1}
    return ChildNames({"apiVersion": "v", "kind": "k", "metadata": metadata, "spec": {"run": 1}}, target)


OWN, OTHER = names_of("own"), names_of("other")


def pod(component, index=None, names=OWN, *, ready=True, waiting=None, exit_code=None, unschedulable=None):
    body = names.child("Pod", component, component if index is None else f"{component}-{index}")
    body["metadata"] |= {"uid": name_of(body), "creationTimestamp": NOW.isoformat()}
    body["spec"] = {"containers": [{"name": "latbench", "image": "older"}]}
    if unschedulable:
        conditions = [{"type": "PodScheduled", "status": "False", "message": unschedulable}]
        return body | {"status": {"phase": "Pending", "conditions": conditions}}
    state = {"running": {}}
    if waiting:
        state, ready = {"waiting": {"reason": waiting}}, False
    if exit_code is not None:
        state, ready = {"terminated": {"exitCode": exit_code, "message": "last words"}}, False
    body["spec"]["nodeName"] = "node"
    body["status"] = {
        "phase": "Running",
        "podIP": "10.0.0.1",
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [{"name": "latbench", "image": "older", "state": state}],
    }
    return body


def lock(names, place, resource="llm:80", recorded=True):
    body = locks.new_lock(names, {resource})
    body["metadata"]["resourceVersion"] = str(place)
    if recorded:
        body["metadata"]["annotations"] |= locks.position_patch(body)["metadata"]["annotations"]
    return body


def observed(phase, target=URL, *, reason=None, age_s=0, due_s=600, cancel=False, first=None, parallelism=2, **seen):
    """`first` is the phase of a target that comes before this one."""
    targets = [{"name": "first", **URL}] if first else []
    targets.append({"name": "t", **target})
    load = {"stages": [{"name": "s", "rate": 1}], "workers": 1}
    spec = parse_spec({"targets": targets, "load": load, "cancel": cancel, "parallelism": parallelism})
    since, due = NOW - timedelta(seconds=age_s), NOW + timedelta(seconds=due_s)
    status = TargetStatus(name="t", phase=phase, reason=reason, message=reason, since=since, deadline=due)
    statuses = [TargetStatus(name="first", phase=first), status] if first else [status]
    seen = {"pods": [], "endpoint": Endpoint(url="http://llm", needs_pods=False)} | seen
    return Observation(OWN, spec, spec.targets[-1], Settings(image="newer"), NOW, status, statuses, **seen)


def starting(*pods, target=URL, **more):
    return observed("Starting", target, pods=list(pods), channel_config_map=channel_config_map(), **more)


def channel_config_map():
    body = OWN.child("ConfigMap", "link")
    return body | {"apiVersion": "v1", "metadata": body["metadata"] | {"uid": "link"}}


def running(target=URL, *, released=True, claim="c", finished=False, replicas=None, **more):
    """`released` is whether the operator has let the load begin."""
    defaults = {
        "pods": [pod("coordinator"), pod("worker", 0)],
        "channel_config_map": channel_config_map(),
        "config_maps": [OWN.child("ConfigMap", "measurements")],
    }
    observation = observed("Running", target, **defaults | more)
    observation.channel = ControlChannel(
        run_config=run_config(observation.spec, observation.target, observation.settings),
        target_state=TargetState(urls=["http://llm"]) if released else None,
        claim=claim if released else None,
        finished=finished,
        seen=replicas or {},
    )
    return observation


def outcome(observation):
    """The next phase, and the reason for its wait or its fault."""
    decision = next_step(observation)
    cause = decision.fault or decision.wait
    return decision.phase, cause.reason if cause else None


def deadline(observation, decision):
    return status_after(observation, decision).deadline


def components(bodies):
    return [label(body, COMPONENT) for body in bodies]


# Queued


def test_a_target_beyond_parallelism_stays_queued_with_no_deadline():
    observation = observed("Queued", first="Running", parallelism=1, reason="Queued", age_s=10**6, due_s=-1)
    assert outcome(observation) == ("Queued", "Queued")
    assert deadline(observation, next_step(observation)) is None


def test_a_target_takes_a_lock_once_those_before_it_are_done():
    decision = next_step(observed("Queued", first="Done", parallelism=1))
    assert (decision.phase, components(decision.create)) == ("Queued", ["ticket"])


def test_a_new_lock_gets_its_position_patched_before_it_counts():
    decision = next_step(observed("Queued", locks=[lock(OWN, 5, recorded=False)]))
    assert (decision.phase, len(decision.patch)) == ("Queued", 1)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (lock(OTHER, 4), ("Queued", "Queued")),
        (lock(OTHER, 6), ("Starting", None)),
        (lock(OTHER, 4, "elsewhere:80"), ("Starting", None)),
    ],
)
def test_only_an_earlier_lock_on_the_same_server_holds_a_target_back(other, expected):
    assert outcome(observed("Queued", locks=[lock(OWN, 5), other])) == expected


def test_a_day_in_the_queue_gives_the_target_up():
    observation = observed("Queued", reason="Queued", age_s=24 * 3600, locks=[lock(OWN, 5), lock(OTHER, 4)])
    assert outcome(observation) == ("Collecting", "Queued")


# Preparing


@pytest.mark.parametrize(
    ("endpoint", "reason", "timeout_s"),
    [
        (not_found("Service", "n", "llm"), "TargetNotFound", 5),
        (Endpoint([]), "TargetNotReady", 1800),
        (Endpoint([pod("server", names=OTHER, ready=False)]), "TargetNotReady", 1800),
    ],
)
def test_a_target_that_cannot_take_load_is_waited_for_until_the_timeout(endpoint, reason, timeout_s):
    assert outcome(observed("Queued", endpoint=endpoint)) == ("Preparing", reason)
    for age_s, phase in ((timeout_s - 1, "Preparing"), (timeout_s, "Collecting")):
        assert outcome(observed("Preparing", endpoint=endpoint, reason=reason, age_s=age_s)) == (phase, reason)


def test_a_target_that_becomes_ready_queues_for_its_server():
    assert outcome(observed("Preparing", reason="TargetNotReady")) == ("Queued", None)


def test_one_managed_server_is_created_without_a_lock():
    decision = next_step(observed("Queued", MANAGED))
    assert (decision.phase, components(decision.create)) == ("Preparing", ["server"])


def test_several_servers_hold_the_lock_on_gpus_until_all_have_a_node():
    assert components(next_step(observed("Queued", TWO_SERVERS)).create) == ["ticket"]
    own = [lock(OWN, 5, "*gpus")]
    assert outcome(observed("Queued", TWO_SERVERS, locks=[*own, lock(OTHER, 4, "*gpus")])) == ("Queued", "Queued")
    assert components(next_step(observed("Queued", TWO_SERVERS, locks=own)).create) == ["server", "server"]
    loading = pod("server", 0, ready=False)
    for second, released in ((pod("server", 1, unschedulable="taint"), []), (pod("server", 1, ready=False), own)):
        assert next_step(observed("Preparing", TWO_SERVERS, locks=own, pods=[loading, second])).delete == released


def test_a_server_deleted_from_a_placed_group_ends_the_target():
    assert outcome(observed("Preparing", TWO_SERVERS, pods=[pod("server", 0)])) == ("Collecting", "ServerLost")


def test_a_missing_deployment_to_copy_is_waited_for():
    target, missing = {"vllm": {"fromDeployment": "gone"}}, not_found("Deployment", "llm", "gone")
    assert outcome(observed("Queued", target, original=missing)) == ("Preparing", "TargetNotFound")


def test_a_server_that_cannot_run_as_asked_ends_the_target():
    container = {"name": "vllm", "image": "i", "command": ["sh", "-c", "vllm serve m | tee log"]}
    original = Original(Workload("Deployment", "d"), [{"metadata": {}, "spec": {"containers": [container]}}])
    target = {"vllm": {"fromDeployment": "d", "args": ["--seed=1"]}}
    assert outcome(observed("Queued", target, original=original)) == ("Collecting", "InvalidSpec")


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, ("Starting", None)),
        ({"ready": False}, ("Preparing", "NotReady")),
        ({"waiting": "ContainerCreating"}, ("Preparing", "ContainerCreating")),
        ({"waiting": "ErrImagePull"}, ("Preparing", "ImagePullFailed")),
        ({"waiting": "ErrImageNeverPull"}, ("Collecting", "ImagePullFailed")),
        ({"waiting": "InvalidImageName"}, ("Collecting", "ImagePullFailed")),
        ({"waiting": "CreateContainerConfigError"}, ("Preparing", "MissingReference")),
        ({"waiting": "CreateContainerError"}, ("Preparing", "CreateContainerError")),
        ({"unschedulable": 'persistentvolumeclaim "c" not found'}, ("Preparing", "MissingReference")),
        ({"unschedulable": "Insufficient nvidia.com/gpu"}, ("Preparing", "Unschedulable")),
        ({"exit_code": 1}, ("Collecting", "ServerCrashed")),
    ],
)
def test_a_managed_servers_pod_decides_what_preparing_does(state, expected):
    assert outcome(observed("Preparing", MANAGED, pods=[pod("server", 0, **state)])) == expected


@pytest.mark.parametrize(
    ("why", "holder", "expected"),
    [
        ("Insufficient nvidia.com/gpu", OTHER, ("Preparing", "TakingTurns")),
        ("Insufficient nvidia.com/gpu", OWN, ("Collecting", "Unschedulable")),
        ("untolerated taint", OTHER, ("Collecting", "Unschedulable")),
    ],
)
def test_a_server_outwaits_its_timeout_only_for_gpus_that_another_target_holds(why, holder, expected):
    seen = {"pods": [pod("server", 0, unschedulable=why)], "servers": [pod("server", 1, holder)]}
    assert outcome(observed("Preparing", MANAGED, reason="Unschedulable", age_s=10**5, **seen)) == expected


def test_one_target_starts_its_load_pods_at_a_time():
    assert outcome(observed("Queued", first="Starting", locks=[lock(OWN, 5)])) == ("Preparing", "TakingTurns")


def test_a_lock_on_a_shared_server_is_kept_for_the_load_and_one_on_gpus_is_not():
    assert not next_step(observed("Queued", locks=[lock(OWN, 5)])).delete
    seen = {"locks": [lock(OWN, 5, "*gpus")], "pods": [pod("server", 0), pod("server", 1)]}
    assert components(next_step(observed("Preparing", TWO_SERVERS, **seen)).delete) == ["ticket"]


# Starting


def test_starting_creates_the_config_maps_then_the_coordinator_then_the_workers():
    assert components(next_step(observed("Starting")).create) == ["measurements", "link"]
    kinds = [body["kind"] for body in next_step(starting()).create]
    assert kinds == ["ServiceAccount", "Role", "RoleBinding", "NetworkPolicy", "Pod"]
    assert not next_step(starting(pod("coordinator", unschedulable="taint"))).create
    assert components(next_step(starting(pod("coordinator"))).create) == ["worker"]


def test_workers_get_the_image_of_a_coordinator_that_an_older_operator_made():
    [worker] = next_step(starting(pod("coordinator"))).create
    assert worker["spec"]["containers"][0]["image"] == "older"


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        (starting(pod("coordinator"), pod("worker", 0)), ("Running", None)),
        (starting(pod("coordinator"), pod("worker", 0, ready=False)), ("Starting", "NotReady")),
        (starting(pod("coordinator"), pod("worker", 0, exit_code=1)), ("Collecting", "WorkerCrashed")),
        (starting(pod("worker", 0)), ("Collecting", "CoordinatorLost")),
        (starting(target=MANAGED), ("Collecting", "ServerLost")),
        (starting(pod("server", 0, exit_code=1), target=MANAGED), ("Collecting", "ServerCrashed")),
    ],
)
def test_starting_ends_when_the_load_pods_are_ready_or_a_pod_is_lost(observation, expected):
    assert outcome(observation) == expected


@pytest.mark.parametrize(("first", "reason"), [("Running", "TakingTurns"), ("Done", "Unschedulable")])
def test_a_load_pod_takes_turns_with_a_running_target_for_room(first, reason):
    assert outcome(starting(pod("coordinator", unschedulable="Insufficient cpu"), first=first)) == ("Starting", reason)


# Running


def test_the_load_begins_when_the_coordinator_is_told_the_targets_address():
    decision = next_step(running(released=False))
    assert (decision.phase, decision.channel_patch.target_state.urls) == ("Running", ["http://llm"])


@pytest.mark.parametrize(("age_s", "begins"), [(60, False), (61, True)])
def test_late_replicas_hold_the_load_for_a_minute(age_s, begins):
    endpoint = Endpoint([pod("server", 0, OTHER), pod("server", 1, OTHER, ready=False)])
    decision = next_step(running(released=False, endpoint=endpoint, reason="LateReplicas", age_s=age_s))
    assert (decision.phase, bool(decision.channel_patch), bool(decision.wait)) == ("Running", begins, not begins)


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({"endpoint": Endpoint([])}, ("Running", "TargetNotReady")),
        ({"cancel": True}, ("Collecting", None)),
        ({"pods": [pod("coordinator")]}, ("Collecting", "WorkerLost")),
        ({"pods": [pod("worker", 0)]}, ("Collecting", "CoordinatorLost")),
        ({"target": MANAGED}, ("Collecting", "ServerLost")),
    ],
)
def test_no_load_begins_after_a_cancel_or_with_a_pod_not_found(seen, expected):
    assert outcome(running(released=False, **seen)) == expected
    assert not next_step(running(released=False, **seen)).channel_patch


@pytest.mark.parametrize(
    ("reason", "age_s", "expected"),
    [
        (None, 15, ("Running", None)),
        (None, 16, ("Running", "ApiUnreachable")),
        ("ApiUnreachable", 59, ("Running", "ApiUnreachable")),
        ("ApiUnreachable", 60, ("Collecting", "ApiUnreachable")),
    ],
)
def test_a_missing_claim_is_reported_once_it_is_late_and_then_ends_the_target(reason, age_s, expected):
    assert outcome(running(claim=None, reason=reason, age_s=age_s)) == expected


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        ({"age_s": 500}, ("Running", None)),
        ({"finished": True}, ("Collecting", None)),
        ({"finished": True, "pods": [pod("worker", 0, exit_code=0)]}, ("Collecting", None)),
        ({"finished": True, "pods": [pod("worker", 0, exit_code=1)]}, ("Collecting", "WorkerCrashed")),
        ({"pods": [pod("coordinator", exit_code=1), pod("worker", 0)]}, ("Collecting", "CoordinatorCrashed")),
        ({"pods": [], "cancel": True}, ("Collecting", None)),
        ({"channel_config_map": None}, ("Collecting", "LinkLost")),
        ({"target": MANAGED}, ("Running", None)),
    ],
)
def test_the_load_runs_until_the_coordinator_finishes_or_is_lost(seen, expected):
    assert outcome(running(**seen)) == expected


@pytest.mark.parametrize(
    ("seen", "reason", "fault"),
    [
        ({"cancel": True}, "Cancelling", None),
        ({"pods": [pod("coordinator")]}, "WorkerLost", "WorkerLost"),
        ({"pods": [pod("coordinator"), pod("worker", 0, exit_code=1)]}, "WorkerCrashed", "WorkerCrashed"),
        ({"replicas": {"gone": Replica(uid="gone")}}, "TargetEvicted", "TargetEvicted"),
    ],
)
def test_the_coordinator_gets_20_s_to_stop(seen, reason, fault):
    assert outcome(running(age_s=500, **seen)) == ("Running", reason)
    assert outcome(running(reason=reason, age_s=19, **seen)) == ("Running", reason)
    assert outcome(running(reason=reason, age_s=20, **seen)) == ("Collecting", fault)


def test_a_cancel_is_passed_on_to_the_coordinator():
    assert next_step(running(cancel=True)).channel_patch.target_state.cancel


def test_a_crashed_workers_log_and_reason_outlast_the_wait():
    pods = [pod("coordinator"), pod("worker", 0, exit_code=1)]
    assert next_step(running(pods=pods, reason="WorkerCrashed", age_s=20)).fault.log == ["last words"]
    assert outcome(running(pods=pods[:1], reason="WorkerCrashed")) == ("Running", "WorkerCrashed")


def test_deleted_measurements_are_created_again_for_the_next_save():
    assert components(next_step(running(config_maps=[])).create) == ["measurements"]


@pytest.mark.parametrize(("age_s", "phase"), [(9, "Running"), (10, "Collecting")])
def test_a_load_over_the_administrators_limit_is_stopped_after_10_s(age_s, phase):
    observation = running(reason="OverLimit", age_s=age_s)
    observation.settings = Settings(image="i", limits={"concurrency": 5})
    observation.status.progress = Progress(stage="s", at=1)
    observation.channel.progress = Progress(stage="s", at=2, in_flight=6)
    assert outcome(observation) == (phase, "OverLimit")


@pytest.mark.parametrize(
    ("age_s", "pods", "is_shown"),
    [(2, ["coordinator", "worker"], True), (31, ["coordinator", "worker"], False), (2, ["worker"], False)],
)
def test_live_figures_go_with_a_silent_or_lost_coordinator_and_the_status_then_rests(age_s, pods, is_shown):
    observation = running(pods=[pod(name, 0) if name == "worker" else pod(name) for name in pods])
    observation.channel.progress = Progress(stage="s", live=LIVE, at=NOW.timestamp() - age_s)
    decision = next_step(observation)
    observation.status = status = status_after(observation, decision)
    assert (status.progress.stage, status.progress.live) == ("s", LIVE if is_shown else None)
    assert status_after(observation, decision) == status


# Collecting and Done

SAVED = Measurements(target=TargetResult(name="t"))


@pytest.mark.parametrize(
    ("seen", "phase", "seals"),
    [
        ({}, "Done", False),
        ({"measurements": SAVED}, "Done", True),
        ({"measurements": SAVED, "cancel": True}, "Done", True),
        ({"measurements": SAVED, "pods": [pod("coordinator")], "age_s": 29}, "Collecting", False),
        ({"measurements": SAVED, "pods": [pod("coordinator")], "age_s": 30}, "Done", True),
        ({"measurements": SAVED, "pods": [pod("worker", 0)], "channel": ControlChannel(finished=True)}, "Done", True),
        ({"measurements": SAVED, "prometheus_is_behind": True, "age_s": 69}, "Collecting", False),
        ({"measurements": SAVED, "prometheus_is_behind": True, "age_s": 70}, "Done", True),
    ],
)
def test_collecting_seals_the_measurements_after_the_load_pods_and_prometheus(seen, phase, seals):
    decision = next_step(observed("Collecting", **seen))
    assert (decision.phase, decision.seal_measurements) == (phase, seals)


@pytest.mark.parametrize(
    ("error", "failed", "server", "age_s", "phase"),
    [
        ("PreflightFailed", None, pod("server", 0), 4, "Collecting"),
        (None, 1, pod("server", 0), 4, "Collecting"),
        (None, 1, pod("server", 0), 5, "Done"),
        (None, 1, pod("server", 0, exit_code=1), 0, "Done"),
        (None, 0, pod("server", 0), 0, "Done"),
        ("KeyRefused", None, pod("server", 0), 0, "Done"),
    ],
)
def test_collecting_gives_the_kubelet_time_to_report_a_crash(error, failed, server, age_s, phase):
    stages = [] if failed is None else [stage(requests={"planned": 1, "sent": 1, "succeeded": 0, "failed": failed})]
    target = TargetResult(name="t", stages=stages, error=error and Fault(reason=error, message="m"))
    seen = {"measurements": Measurements(target=target), "endpoint": Endpoint([server])}
    assert next_step(observed("Collecting", age_s=age_s, **seen)).phase == phase


def test_a_fault_while_collecting_ends_in_done():
    assert outcome(observed("Collecting", error=Failure(Reason.INTERNAL_ERROR, "m"))) == ("Done", "InternalError")
    assert outcome(observed("Collecting", pods=[pod("worker", 0)], due_s=-1)) == ("Done", "DeadlineExceeded")


def test_load_pods_go_at_collecting_and_only_the_measurements_stay_at_done():
    assert tuple(PHASES) == get_args(TargetPhase)
    children = ["worker", "server", "ticket", "measurements"]
    kept = [[child for child in children if keeps_child(phase, child)] for phase in ("Running", "Collecting", "Done")]
    assert kept == [children, children[1:], ["measurements"]]


# Any phase


def test_a_lost_permission_ends_any_phase_but_running():
    seen = {"error": Wait(Reason.FORBIDDEN, "m"), "reason": "Forbidden", "age_s": 300}
    assert outcome(starting(**seen)) == ("Collecting", "Forbidden")
    assert outcome(running(**seen)) == ("Running", "Forbidden")


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        (403, "exceeded quota", ("Preparing", "QuotaExceeded")),
        (403, "cannot create resource", ("Preparing", "Forbidden")),
        (500, "failed calling webhook", ("Preparing", "Refused")),
        (422, "invalid", ("Collecting", "Refused")),
    ],
)
def test_a_refused_pod_is_waited_for_unless_it_is_invalid(status, message, expected):
    assert outcome(observed("Queued", MANAGED, refused_creation=refusal(status, message))) == expected


@pytest.mark.parametrize("phase", ["Queued", "Preparing", "Starting"])
def test_a_cancel_before_the_load_goes_straight_to_collecting(phase):
    assert outcome(observed(phase, cancel=True)) == ("Collecting", None)


def test_a_timeout_counts_from_the_change_of_reason():
    observation = observed("Preparing", endpoint=not_found("Service", "n", "llm"), reason="TargetNotReady", age_s=500)
    assert outcome(observation) == ("Preparing", "TargetNotFound")


def test_no_wait_runs_out_just_after_an_outage_but_a_failure_still_counts():
    assert outcome(running(claim=None, reason="ApiUnreachable", age_s=99, just_after_outage=True))[0] == "Running"
    assert outcome(running(pods=[], just_after_outage=True)) == ("Collecting", "CoordinatorLost")


@pytest.mark.parametrize(
    "observation",
    [
        observed("Queued", due_s=-1),
        observed("Preparing", endpoint=Endpoint([]), due_s=-1),
        starting(due_s=-1),
        running(due_s=-1),
    ],
)
def test_a_target_still_in_its_phase_at_the_deadline_is_given_up(observation):
    assert outcome(observation) == ("Collecting", "DeadlineExceeded")


def test_a_deadline_holds_for_its_phase_and_the_next_phase_gets_its_own():
    staying, leaving = starting(), starting(pod("coordinator"), pod("worker", 0), due_s=-1)
    assert deadline(staying, next_step(staying)) == staying.status.deadline
    assert deadline(leaving, next_step(leaving)) > NOW + timedelta(minutes=15)


@pytest.mark.parametrize(
    ("observation", "expected_s"),
    [
        (observed("Queued", MANAGED), 0),
        (running(), 1),
        (observed("Preparing", endpoint=Endpoint([]), reason="TargetNotReady", age_s=20), 5),
        (observed("Preparing", endpoint=Endpoint([]), reason="TargetNotReady", age_s=600), 15),
        (observed("Queued", first="Running", parallelism=1), 600),
        (
            starting(pod("coordinator"), pod("worker", 0, waiting="ErrImagePull"), reason="ImagePullFailed", age_s=50),
            10,
        ),
    ],
)
def test_the_next_pass_is_due_by_the_timeout_and_sooner_for_what_is_not_watched(observation, expected_s):
    assert requeue_after_s(observation, next_step(observation)) == expected_s


@pytest.mark.parametrize("target", [URL, MANAGED])
@pytest.mark.parametrize(("budget_hours", "fault"), [(1.5, None), (1, "BudgetExhausted")])
def test_a_confirmation_goes_on_from_what_the_first_run_used_and_not_from_when_it_began(target, budget_hours, fault):
    observation = observed("Done", target)
    observation.spec = observation.spec.model_copy(update={"budget": Budget(gpu_hours=budget_hours)})
    observation.status.spend = Spend(gpus=1, gpu_hours=1, since=NOW.timestamp() - 5 * 3600)
    observation.status = repeat_status(observation.status, Repeat(number=1, kind="Confirmation"), NOW)
    observation.statuses = [observation.status]
    decision = next_step(observation)
    assert (decision.fault and decision.fault.reason) == fault
    assert bool(decision.create) == (not fault)
    assert status_after(observation, decision).spend.gpu_hours == pytest.approx(1)
