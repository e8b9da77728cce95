"""Collecting and Done: a target's measurements are sealed."""

from latbench.result.run import TargetResult
from latbench_operator.observation import Observation
from latbench_operator.pods.disruptions import ended_on_failed_requests
from latbench_operator.pods.state import may_run, termination
from latbench_operator.state_machine.decision import Decision

_MAX_POD_STOP_S = 30
_MAX_PROMETHEUS_DELAY_S = 70
_MAX_CRASH_REPORT_S = 5


def awaits_load_pods(observation: Observation) -> bool:
    """Whether a coordinator that is being deleted may still save, so that it is too early to read the measurements."""
    if observation.channel.finished or observation.age_s >= _MAX_POD_STOP_S:
        return False
    pods = observation.own_pods("coordinator") + observation.own_pods("worker")
    return any(may_run(pod, observation.now) for pod in pods)


def _awaits_crash_report(observation: Observation, target: TargetResult) -> bool:
    """A kubelet reports a crash a second or two after the requests have failed."""
    pods = observation.target_pods
    seem_alive = bool(pods) and not any(map(termination, pods))
    return seem_alive and ended_on_failed_requests(target) and observation.age_s < _MAX_CRASH_REPORT_S


def collecting_step(observation: Observation) -> Decision:
    """A managed server is kept through this phase, so that Prometheus gets its last sample."""
    if awaits_load_pods(observation):
        return Decision("Collecting")
    if not observation.measurements:
        return Decision("Done")
    if _awaits_crash_report(observation, observation.measurements.target):
        return Decision("Collecting")
    prometheus = observation.settings.prometheus
    max_delay_s = _MAX_PROMETHEUS_DELAY_S + (prometheus.ingest_delay_s if prometheus else 0)
    if observation.prometheus_is_behind and observation.age_s < max_delay_s:
        return Decision("Collecting")
    return Decision("Done", seal_measurements=True)


def done_step(_: Observation) -> Decision:
    """Once all targets are Done, benchmark/finish.py stores the result."""
    return Decision("Done")
