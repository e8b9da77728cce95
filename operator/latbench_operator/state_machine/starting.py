"""Starting: creates a target's control channel, its coordinator and its workers."""

from latbench.driver import Repeat, TrialConfig
from latbench.kube.api import Object
from latbench.kube.channel import ControlChannel
from latbench_operator import locks
from latbench_operator.manifests import groups, load_pods
from latbench_operator.names import name_of, reference
from latbench_operator.observation import Observation
from latbench_operator.pods.diagnosis import most_severe, pod_failure
from latbench_operator.pods.state import is_ready, main_container
from latbench_operator.state_machine.decision import COORDINATOR_DELETED, SERVER_DELETED, Decision, fail, wait_or_fail
from latbench_operator.state_machine.preparing import shared_resources
from latbench_operator.waits import POD_START_S, Failure


def _absent(wanted: list[Object], present: list[Object]) -> list[Object]:
    present_names = set(map(name_of, present))
    return [body for body in wanted if name_of(body) not in present_names]


def starting_step(observation: Observation) -> Decision:
    if failure := server_failure(observation):
        return fail(failure)
    child_names, settings = observation.child_names, observation.settings
    # The coordinator can write to the control channel, so no pod is built from the run config that is stored there.
    config = load_pods.run_config(observation.spec, observation.target, settings)
    if repeat := observation.status.repeat:
        config.repeat = Repeat(number=repeat.number, kind=repeat.kind, stages=repeat.stages)
    if observation.tuned and (trial := observation.status.trial):
        config.trial = TrialConfig(
            number=trial.number, kind=trial.kind, candidate=trial.candidate, target=observation.tuned
        )
    if not observation.channel_config_map:
        channel = ControlChannel(benchmark=reference(child_names.benchmark), run_config=config)
        config_map = locks.with_resources(child_names.child("ConfigMap", "link"), shared_resources(observation))
        measurements = child_names.child("ConfigMap", "measurements")
        return Decision("Starting", create=[measurements, config_map | channel.content()])

    coordinators, workers = observation.own_pods("coordinator"), observation.own_pods("worker")
    if not coordinators:
        if workers:
            return fail(COORDINATOR_DELETED)
        wanted = load_pods.coordinator(child_names, config, settings, observation.channel_config_map)
        return Decision("Starting", create=wanted)

    address = coordinators[0]["status"].get("podIP")
    if address and len(workers) < config.workers:
        # The operator may have been upgraded since it created the coordinator, whose version the workers must have.
        settings = settings.model_copy(update={"image": main_container(coordinators[0])["image"]})
        wanted = [load_pods.worker(child_names, config, settings, index, address) for index in range(config.workers)]
        return Decision("Starting", create=_absent(wanted, workers))

    if unready := [pod for pod in coordinators + workers if not is_ready(pod)]:
        return wait_or_fail("Starting", most_severe(unready, settings.scheduling_timeout.seconds, POD_START_S))
    return Decision("Running")


def server_failure(observation: Observation) -> Failure | None:
    """Counts only before the load. Under load, a managed server's crash is a problem of the stages that it touches."""
    managed, servers = observation.target.managed, observation.own_pods("server")
    if managed and len(servers) < managed.replicas * groups.group_size(servers):
        return SERVER_DELETED
    return next(filter(None, map(pod_failure, servers)), None)
