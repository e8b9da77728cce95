"""Whether other clients use the server, from two scrapes of its pods."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from latbench.result.run import Tally
from latbench.result.server import Role
from latbench.server_metrics.series import PodSample, increases_between, prefill_pods

MAX_HEALTH_CHECK_TOKENS = 16
MIN_SEEN_SHARE = 0.95
"""The share of our answered requests that the pods must count. A server can count the last ones a moment late."""


class Snapshot(NamedTuple):
    """One scrape of the target."""

    pods: dict[str, PodSample]
    """The pods that answered, by name."""
    unread: str | None = None
    """Why a pod, or all of them, gave no sample."""
    roles: Mapping[str, Role] = {}

    @property
    def in_flight(self) -> int | None:
        """Requests running or waiting on the pods that say so."""
        gauges = [pod.get(signal) for pod in self.pods.values() for signal in ("running", "waiting")]
        known = [gauge for gauge in gauges if gauge is not None]
        return round(sum(known)) if known else None


class OtherRequests(NamedTuple):
    at_least: int
    uncertainty: str | None = None
    """Why there may have been more."""
    has_unseen_pods: bool = False
    """Whether some of our requests went to pods that are not read at all."""


class Traffic(NamedTuple):
    state: Literal["Busy", "Idle", "Unknown"]
    evidence: str = ""


def _finishing_pod_increases(before: Snapshot, after: Snapshot) -> list[dict[str, float]]:
    """The counter increases of each pod but the prefill pods."""
    shared = before.pods.keys() & after.pods.keys()
    increases = {name: increases_between(before.pods[name], after.pods[name]) for name in shared}
    return [increases[name] for name in shared - prefill_pods(increases, after.roles)]


def _why_incomplete(before: Snapshot, after: Snapshot) -> str | None:
    if unread := after.unread or before.unread:
        return unread
    if changed := before.pods.keys() ^ after.pods.keys():
        return f"{min(changed)} came or left"
    for name, pod in after.pods.items():
        if pod.restarts != before.pods[name].restarts:
            return f"{name} restarted"
    return None


def other_requests(before: Snapshot, after: Snapshot, ours: Tally) -> OtherRequests:
    """How many requests other clients sent between two moments at which none of ours was open.

    `ours.output_tokens` is the most that the server can have generated for us.
    """
    pods = _finishing_pod_increases(before, after)
    uncertainty = _why_incomplete(before, after)
    if any("requests" in pod for pod in pods):
        finished = round(sum(pod.get("requests", 0) for pod in pods))
        if not uncertainty and finished + 1 < MIN_SEEN_SHARE * ours.answered:
            uncertainty = f"the pods read finished only {finished} of our {ours.answered} answered requests"
            return OtherRequests(0, uncertainty, has_unseen_pods=True)
        return OtherRequests(max(0, finished - ours.requests), uncertainty)
    if ours.inputs:
        return OtherRequests(0, uncertainty or "/metrics does not count inputs")
    if any("output_tokens" in pod for pod in pods):
        # This engine counts no requests, so others' replies are taken to be as long as ours.
        generated = sum(pod.get("output_tokens", 0) for pod in pods)
        tokens_per_request = max(1, ours.output_tokens / max(1, ours.requests))
        return OtherRequests(max(0, int((generated - ours.output_tokens) / tokens_per_request)), uncertainty)
    return OtherRequests(0, uncertainty or "/metrics counts neither requests nor tokens")


def generated_tokens(before: Snapshot, after: Snapshot) -> int | None:
    """The tokens that the pods made between two scrapes. None unless all of them were counted."""
    pods = _finishing_pod_increases(before, after)
    if _why_incomplete(before, after) or not pods or not all("output_tokens" in pod for pod in pods):
        return None
    return round(sum(pod["output_tokens"] for pod in pods))


def traffic_between(before: Snapshot, after: Snapshot) -> Traffic:
    """Whether the server was in use while latbench sent nothing. One short request is taken for a health check.

    Requests in flight that make no progress give Unknown, as some engines refresh their gauges only every 30 s.
    """
    pods = _finishing_pod_increases(before, after)
    in_flight = after.in_flight or 0
    finished = round(sum(pod.get("requests", 0) for pod in pods))
    tokens = round(sum(pod.get("output_tokens", 0) for pod in pods))
    evidence = f"with no load from latbench it had {in_flight} requests in flight"
    if finished and finished + in_flight > 1:
        return Traffic("Busy", f"{evidence} and finished {finished}")
    if tokens > MAX_HEALTH_CHECK_TOKENS and (in_flight or not finished):
        return Traffic("Busy", f"{evidence} and generated {tokens} tokens")
    if in_flight:
        return Traffic("Unknown", evidence)
    if gap := _why_incomplete(before, after):
        return Traffic("Unknown", gap)
    if after.in_flight is None and not any("requests" in pod for pod in pods):
        return Traffic("Unknown", "/metrics shows neither finished nor running requests")
    return Traffic("Idle")
