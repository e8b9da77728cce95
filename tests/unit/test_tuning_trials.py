"""How the operator runs the tuner's trials: the transitions, the log, the kept nodes, and the agreement of replies."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from latbench.driver import Measurements
from latbench.kube.status import BenchmarkStatus
from latbench.kube.storage import PART_BYTES, TuningLog, pack_measurements, pack_tuning_log, unpack_tuning_log
from latbench.manifest.reader import parse_spec
from latbench.reasons import ProblemKind
from latbench.result.capacity import Capacity
from latbench.result.run import Fault, Result, TargetResult, Verdict
from latbench.result.spend import Spend
from latbench.result.stage import Problem
from latbench.result.tuning import Agreement, Predicted, Trial
from latbench.spec.managed import Workload
from latbench.spec.size import json_bytes
from latbench.tuning.agreement import agreement, prompts_to_compare
from latbench.tuning.candidates import candidates_of, describe
from latbench.tuning.choice import MAX_TRIALS, next_trial
from latbench.tuning.conclusion import conclude
from latbench_operator import spending
from latbench_operator.benchmark.children import clean_up
from latbench_operator.benchmark.status import MAX_STATUS_BYTES, with_figures
from latbench_operator.benchmark.tuning import MAX_REPEATS, as_trial, end_trial, plan_trial, tuned_result
from latbench_operator.manifests.keepers import keeper_pods, on_kept_nodes, weights_volume
from latbench_operator.manifests.servers import server_pods
from latbench_operator.names import ChildNames, name_of
from latbench_operator.observation import Observation
from latbench_operator.pods.original import Original
from latbench_operator.settings import Settings
from latbench_operator.state_machine.phases import next_step
from latbench_operator.state_machine.statuses import first_status
from support.stacks import template

NOW = datetime(2026, 1, 1, tzinfo=UTC)
BENCHMARK = {
    "apiVersion": "v",
    "kind": "k",
    "metadata": {"name": "b", "namespace": "n", "uid": "u"},
    "spec": {"run": 1},
}
SETTINGS = Settings(image="latbench")
READY = {"phase": "Running", "podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}


def tuned(engine="vllm", budget=None, **server):
    server = {"model": "m", "gpus": 2, "tune": {}} | server
    target = {"name": "t", engine: {key: value for key, value in server.items() if value is not None}}
    return parse_spec({"targets": [target], "load": {"search": {}}, **({"budget": budget} if budget else {})})


class ConfigMaps(dict):
    """Stands in for the API server."""

    def get(self, kind, namespace, name):
        return super().get(name)

    def create(self, body):
        return None if name_of(body) in self else self.setdefault(name_of(body), body)

    def delete(self, body):
        del self[name_of(body)]


def observed(spec, trial, phase, **seen):
    status = first_status("t", NOW, trial).model_copy(update={"phase": phase})
    names = ChildNames(BENCHMARK, "t", trial.number)
    observation = Observation(names, *as_trial(spec, spec.targets[0], trial), SETTINGS, NOW, status, [status], [])
    return replace(observation, tuned=spec.targets[0], **seen)


def first_trial(spec):
    return plan_trial(spec, spec.targets[0], TuningLog())


def second_trial(spec):
    baseline = Trial(candidate=0, kind="Confirmation", seconds=900, rate=5, tolerance=0.05)
    return plan_trial(spec, spec.targets[0], TuningLog(trials=[baseline]))


def end(api, spec, trial, rate=None, error=None, problems=(), limited_by="Server"):
    """Returns the trial's last status, and the next trial."""
    observation = observed(spec, trial, "Collecting")
    observation.status.error = error and Fault(reason=error, message="why", log=["last words"])
    if rate is not None:
        capacity = Capacity(rate=rate or None, limited_by=limited_by, message="found", probes=1, load_seconds=1)
        found = Trial(candidate=trial.candidate, kind=trial.kind, seconds=0, rate=rate, tolerance=0.05)
        target = TargetResult(name="t", capacity=capacity, problems=list(problems), error=observation.status.error)
        saved = pack_measurements(Measurements(target=target, finished=True, trial=found))
        api.create(observation.child_names.child("ConfigMap", "measurements") | saved | {"immutable": True})
    following = end_trial(api, observation, spec)
    assert end_trial(api, observation, spec) == following
    status = observation.status.model_copy(update={"phase": "Done"})
    current = first_status("t", NOW, following) if following else status
    clean_up(api, list(api.values()), BENCHMARK, BenchmarkStatus(targets=[current]), NOW)
    return status, following


def result_of(api, spec, status):
    return tuned_result(api, BENCHMARK, spec, spec.targets[0], status)


@pytest.mark.parametrize("error", ["ServerOutOfMemory", "KvCacheTooSmall", "ServerCrashed", "BadServerArgument"])
def test_a_candidate_that_does_not_start_is_a_finding_and_the_baseline_wins(error):
    api, spec = ConfigMaps(), tuned()
    status, trial = end(api, spec, first_trial(spec), rate=5)
    while trial:
        status, trial = end(api, spec, trial, error=error)
    result = result_of(api, spec, status)
    assert (result.error, result.capacity.rate, result.tuning.winner, result.tuning.finished) == (None, 5, 0, True)
    assert result.tuning.trials[1].failure == f"{error}: why"
    assert len(api) == 3  # The baseline's measurements, and the last two logs.


def test_a_crash_under_load_voids_the_rate_that_the_coordinator_found():
    api, spec = ConfigMaps(), tuned()
    _, trial = end(api, spec, first_trial(spec), rate=5)
    status, _ = end(api, spec, trial, rate=50, problems=[Problem.of(ProblemKind.SERVER_OUT_OF_MEMORY, "it died")])
    crashed = result_of(api, spec, status).tuning.trials[1]
    assert (crashed.rate, crashed.failure) == (None, "ServerOutOfMemory: it died")


@pytest.mark.parametrize("error", ["BudgetExhausted", "WorkerOutOfMemory", "Refused"])
def test_a_failure_that_is_not_the_candidates_ends_the_tuning_and_keeps_the_finished_trials(error):
    api, spec = ConfigMaps(), tuned()
    _, trial = end(api, spec, first_trial(spec), rate=5)
    status, following = end(api, spec, trial, error=error)
    result = result_of(api, spec, status)
    assert (following, result.capacity.rate, len(result.tuning.trials), result.tuning.finished) == (None, 5, 1, False)
    assert result.error.reason == error and "the tuner stopped in trial 2" in result.error.message


def test_a_trial_that_the_load_generator_could_not_measure_does_not_count_against_its_candidate():
    api, spec = ConfigMaps(), tuned()
    _, trial = end(api, spec, first_trial(spec), rate=5)
    while trial:
        status, trial = end(api, spec, trial, rate=0, limited_by="Client")
    result = result_of(api, spec, status)
    assert (result.error.reason, len(result.tuning.trials), result.capacity.rate) == ("InvalidMeasurement", 1, 5)
    assert status.trial.number == 2 + MAX_REPEATS


@pytest.mark.parametrize(
    "disruption",
    [
        *({"error": error} for error in ("ServerEvicted", "WorkerLost", "CoordinatorEvicted", "ServerLeftIdle")),
        {"rate": 0, "limited_by": "Client"},
        {"rate": 50, "error": "TargetEvicted", "problems": [Problem.of(ProblemKind.SERVER_CRASHED, "exit code 137")]},
    ],
)
@pytest.mark.parametrize("numbers", [{1}, {2, 3}])
def test_a_disrupted_trial_is_repeated_and_the_winner_has_its_own_measurements(disruption, numbers):
    api, spec = ConfigMaps(), tuned(tune={"args": {"--max-num-seqs": [False], "--max-num-batched-tokens": [False]}})
    trial = first_trial(spec)
    while trial:
        outcome = disruption if trial.number in numbers else {"rate": 10 + trial.number if trial.candidate else 5}
        status, trial = end(api, spec, trial, **outcome)
    result = result_of(api, spec, status)
    assert (result.error, result.tuning.outcome, result.tuning.finished) == (None, "Improved", True)
    assert [(each.candidate, each.failure) for each in result.tuning.trials] == [(0, None), (1, None), (1, None)]
    assert result.capacity.rate == 10 + 3 + len(numbers)


@pytest.mark.parametrize("error", ["ServerUnavailable", "PreflightFailed"])
def test_a_server_that_falls_silent_is_blamed_only_the_second_time_as_the_network_may_be_the_cause(error):
    api, spec = ConfigMaps(), tuned()
    _, trial = end(api, spec, first_trial(spec), rate=5)
    _, again = end(api, spec, trial, error=error)
    assert (again.candidate, again.kind) == (trial.candidate, trial.kind)
    status, _ = end(api, spec, again, error=error)
    assert [each.failure for each in result_of(api, spec, status).tuning.trials] == [None, f"{error}: why"]


def test_a_baseline_that_is_evicted_every_time_ends_the_run_with_that_error():
    api, spec = ConfigMaps(), tuned()
    trial = first_trial(spec)
    while trial:
        status, trial = end(api, spec, trial, error="ServerEvicted")
    assert (result_of(api, spec, status).error.reason, status.trial.number) == ("ServerEvicted", 1 + MAX_REPEATS)


def test_the_budget_counts_a_trial_that_was_repeated():
    spec = tuned()
    log = unpack_tuning_log(pack_tuning_log(TuningLog(repeated={1: 600})) | {"metadata": {"name": "log"}})
    trial = plan_trial(spec, spec.targets[0], log)
    assert (trial.number, trial.candidate, trial.held_seconds) == (2, 0, 600)


@pytest.mark.parametrize(
    ("tune", "fastest", "winner"),
    [({}, "gpus=1", "--max-num-seqs=256"), ({"args": {"--kv-cache-dtype": [False, "fp8"]}}, "fp8", "fp8")],
)
def test_settings_that_change_the_answers_win_only_if_the_user_added_them(tune, fastest, winner):
    spec = tuned(tune=tune)
    server, search, trials = spec.targets[0].managed, spec.load.search, []
    labels = [describe(server, settings) for settings in candidates_of(server)]
    while planned := next_trial(server, search, trials):
        is_fastest = fastest in labels[planned.candidate]
        rate = 20 if is_fastest else 10 if "--max-num-seqs=256" in labels[planned.candidate] else 5
        trials.append(Trial(candidate=planned.candidate, kind=planned.kind, seconds=1, rate=rate, tolerance=0.05))
        if planned.kind == "Confirmation" and planned.candidate:
            trials[-1].agreement = Agreement(prompts=64, share=1 - is_fastest, baseline_share=1, differs=is_fastest)
    tuning = conclude(server, search, trials)
    assert winner in labels[tuning.winner] and tuning.agreement.differs == bool(tune)
    assert ("changed the answers" in tuning.message) == (not tune)
    assert sum(bool(trial.agreement and trial.agreement.differs) for trial in trials) == 1


@pytest.mark.parametrize(("rate", "trials"), [(None, 1), (9, 2)])
def test_a_cancel_starts_no_further_trial_and_keeps_the_finished_ones(rate, trials):
    api, spec = ConfigMaps(), tuned()
    _, trial = end(api, spec, first_trial(spec), rate=5)
    spec = spec.model_copy(update={"cancel": True})
    status, following = end(api, spec, trial, rate=rate)
    result = result_of(api, spec, status)
    assert (following, result.error, result.capacity.rate, len(result.tuning.trials)) == (None, None, 5, trials)


def test_a_mistake_in_the_baseline_ends_the_run_at_once_and_a_lack_of_memory_does_not():
    api, spec = ConfigMaps(), tuned()
    status, trial = end(api, spec, first_trial(spec), error="ModelUnavailable")
    assert trial is None and result_of(api, spec, status).error.reason == "ModelUnavailable"
    trial = first_trial(spec)
    while trial:
        status, trial = end(api, spec, trial, error="ServerOutOfMemory")
    result = result_of(api, spec, status)
    assert len(result.tuning.trials) > 1 and result.error.log == ["last words"]


def pods_of(spec, trial, original=None):
    observation = observed(spec, trial, "Preparing")
    return server_pods(observation.child_names, observation.spec, observation.target.managed, original)


def running_on(pods, *nodes):
    placed = zip(pods, nodes, strict=True)
    return [pod | {"spec": pod["spec"] | {"nodeName": node}, "status": READY} for pod, node in placed]


@pytest.mark.parametrize(("engine", "flag"), [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size")])
def test_a_split_gives_each_replica_its_share_of_the_gpus(engine, flag):
    spec = tuned(engine, gpus=4, tune={"args": {flag: [2]}})
    pods = pods_of(spec, second_trial(spec))
    containers = [pod["spec"]["containers"][0] for pod in pods]
    assert [container["resources"]["limits"]["nvidia.com/gpu"] for container in containers] == [2, 2]
    assert all(f"{flag}=2" in container["args"] for container in containers)
    assert not {name_of(pod) for pod in pods} & {name_of(pod) for pod in pods_of(spec, first_trial(spec))}


def test_a_copy_gets_the_candidates_flags_after_its_own():
    spec = tuned(model=None, gpus=None, fromDeployment="llm", tune={"args": {"--kv-cache-dtype": ["fp8"]}})
    original = Original(Workload("Deployment", "llm"), [template()])
    [pod] = pods_of(spec, second_trial(spec), original)
    assert "--kv-cache-dtype=fp8" in pod["spec"]["containers"][0]["args"]


def test_the_next_candidate_starts_only_when_the_last_one_has_freed_its_gpus():
    spec = tuned()
    last = running_on(pods_of(spec, first_trial(spec)), "a")
    decision = next_step(observed(spec, second_trial(spec), "Preparing", pods=last))
    assert (decision.wait.reason, decision.create) == ("StoppingCandidate", [])
    assert next_step(observed(spec, second_trial(spec), "Preparing")).create


@pytest.mark.parametrize(("gpu_hours", "fault"), [(0.5, "BudgetExhausted"), (0.6, None)])
def test_the_budget_counts_all_trials_and_not_the_wait_between_them(gpu_hours, fault):
    spec = tuned(budget={"gpuHours": gpu_hours})
    observation = observed(spec, second_trial(spec), "Preparing")
    observation.status.spend = Spend(gpus=2, since=NOW.timestamp() - 7200, gpu_hours=0.5)
    assert spending.spend(observation).gpu_hours == 0.5
    decision = next_step(observation)
    assert (decision.fault and decision.fault.reason, bool(decision.create)) == (fault, not fault)


def keepers_of(spec, *nodes, has_volume=True):
    server, servers = spec.targets[0].managed, running_on(pods_of(spec, first_trial(spec)), *nodes)
    volume = weights_volume(server, servers[0], "disk", 24 << 10) if has_volume else None
    pods = keeper_pods(ChildNames(BENCHMARK, "t", 1), spec, SETTINGS, server, servers, volume)
    return running_on(pods, *nodes)


def required_node(pod):
    required = pod["spec"]["affinity"]["nodeAffinity"].get("requiredDuringSchedulingIgnoredDuringExecution")
    return required and required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0]


def test_the_replicas_of_a_split_go_to_the_baselines_nodes_and_each_mounts_its_nodes_weights():
    spec = tuned(replicas=2, tune={"args": {"--tensor-parallel-size": [1]}})
    keepers = keepers_of(spec, "a", "b")
    pods = on_kept_nodes(pods_of(spec, second_trial(spec)), keepers, spec.targets[0].managed)
    claims = {required_node(keeper): f"{name_of(keeper)}-kept-weights" for keeper in keepers}
    assert sorted(map(required_node, pods)) == ["a", "a", "b", "b"]
    for pod in pods:
        assert pod["spec"]["volumes"][-1]["persistentVolumeClaim"]["claimName"] == claims[required_node(pod)]
    [container] = keepers[0]["spec"]["containers"]
    assert "nvidia.com/gpu" not in container["resources"]["limits"] and "livenessProbe" in container


@pytest.mark.parametrize(
    ("server", "has_volume"),
    [
        ({}, False),
        ({"modelCache": {"claimName": "models"}}, True),
        ({"image": "registry.example.com/with-weights:1"}, True),
        ({"env": [{"name": "HF_HUB_OFFLINE", "value": "1"}]}, True),
    ],
)
def test_a_server_that_may_bring_its_own_weights_keeps_its_cache_and_only_prefers_the_node(server, has_volume):
    spec = tuned(**server)
    keepers = keepers_of(spec, "a", has_volume=has_volume)
    pod = on_kept_nodes(pods_of(spec, second_trial(spec)), keepers, spec.targets[0].managed)[0]
    assert not required_node(pod) and "kept-weights" not in str(pod)


def test_a_server_that_finds_its_kept_node_taken_is_made_again_for_any_node():
    spec = tuned(gpus=1, tune={"args": {"--kv-cache-dtype": ["fp8"]}})
    [keeper] = keepers_of(spec, "a")
    [pod] = on_kept_nodes(pods_of(spec, second_trial(spec)), [keeper], spec.targets[0].managed)
    pod["status"] = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "message": "Insufficient gpu"}]}
    observation = observed(spec, second_trial(spec), "Preparing", pods=[keeper, pod])
    observation.status.reason = "Unschedulable"
    assert not next_step(observation).delete
    observation.status.since = NOW - timedelta(seconds=60)
    assert next_step(observation).delete == [keeper, pod]


def test_ten_pools_of_200_candidates_fit_the_status_and_each_log_fits_a_config_map():
    spec = tuned(
        gpus=1, tune={"args": {"--max-num-seqs": list(range(1, 21)), "--max-num-batched-tokens": list(range(1, 11))}}
    )
    draw = random.Random(0).random
    predicted = [Predicted(candidate=index, rate=draw(), e2e_ms=draw()) for index in range(1, 201)]
    trials = [
        Trial(candidate=index, kind="Screening" if index else "Confirmation", seconds=1, rate=1, predicted=predicted)
        for index in range(MAX_TRIALS)
    ]
    packed = pack_tuning_log(TuningLog(trials=trials)) | {"metadata": {"name": "log"}}
    assert json_bytes(packed) < PART_BYTES and unpack_tuning_log(packed).trials == trials
    tuning = conclude(spec.targets[0].managed, spec.load.search, trials)
    targets = [TargetResult(name=f"t{index}", tuning=tuning) for index in range(10)]
    verdict = Verdict(passed=True, valid=True, phase="Passed", reason="Measured")
    status = with_figures(
        BenchmarkStatus(), Result(name="b", finished_at=NOW, verdict=verdict, targets=targets, spec={})
    )
    assert json_bytes(status.stored()) < MAX_STATUS_BYTES / 4 and status.targets[9].tuning["message"]


def replies(rng, changed):
    return {line: tuple(str(rng.random()) if rng.random() < changed else "usual" for _ in "ab") for line in range(64)}


@pytest.mark.parametrize(("noise", "changed", "least", "most"), [(0, 0, 0, 0), (0.1, 0.1, 0, 10), (0.1, 0.5, 190, 200)])
def test_replies_differ_only_beyond_the_baselines_disagreement_with_itself(noise, changed, least, most):
    rng = random.Random(1)
    assert least <= sum(agreement(replies(rng, noise), replies(rng, changed)).differs for _ in range(200)) <= most


def test_too_few_common_replies_give_no_agreement():
    assert agreement(replies(random.Random(0), 0), {1: ("usual", "usual")}) is None
    assert len({str(row.messages) for row in prompts_to_compare([])}) == 64
