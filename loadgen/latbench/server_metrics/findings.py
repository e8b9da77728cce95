"""What the server's figures say about how far a stage's numbers can be compared."""

import math

from latbench.result.run import TargetResult
from latbench.result.server import ServerFigures
from latbench.result.stage import Problem, StageResult

MISLEADING_OTHER_SHARE = 0.05
MISLEADING_HIT_RATE = 0.1
NOTABLE_HIT_RATE = 0.02
TEMPLATE_TOKENS = 96
"""A chat template opens every prompt alike, with up to about this many tokens where it has a default system prompt."""
LEAD_TOKENS = 4


def server_problems(stage: StageResult, target: TargetResult) -> list[Problem]:
    server = stage.server or ServerFigures()
    uneven = _uneven_replicas(server, role=None) or _uneven_replicas(server, role="Prefill")
    found = _other_traffic(stage), uneven, _cache_hits(stage, server, target), _preemptions(server)
    return [problem for problem in found if problem]


def _problem(kind: str, misleads: bool, message: str) -> Problem:
    return Problem(kind=kind, effect="NotComparable" if misleads else "Note", message=message)


def shared_with_others(stage: StageResult) -> bool:
    """Whether others sent enough requests to change the figures. One or two are likelier a health check."""
    others = (stage.server and stage.server.other_requests) or 0
    return others > max(2, MISLEADING_OTHER_SHARE * (others + stage.requests.sent))


def _other_traffic(stage: StageResult) -> Problem | None:
    if not (stage.server and stage.server.other_requests):
        return None
    return _problem(
        "OtherTraffic",
        shared_with_others(stage),
        f"the server also finished {stage.server.other_requests} requests from other clients, beside our "
        f"{stage.requests.sent}; measure a server that has no other traffic for figures that can be compared",
    )


def _uneven_replicas(server: ServerFigures, role: str | None) -> Problem | None:
    replicas = [replica for replica in server.replicas or [] if replica.role == role]
    counts = {replica.name: replica.requests for replica in replicas if replica.requests is not None}
    # A replica that came, left or restarted has a smaller share for a good reason.
    if len(counts) < 2 or server.incomplete:
        return None
    even = sum(counts.values()) / len(counts)
    least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    chance = 4 * math.sqrt(even * (1 - 1 / len(counts)))
    if max(counts[most] - even, even - counts[least]) <= max(even / 4, chance):
        return None
    # It misleads once requests queue on one replica while another has room.
    queued = server.waiting is not None and server.waiting.mean >= 1
    return _problem(
        "UnevenReplicas",
        queued and counts[most] >= 1.5 * even,
        f"{most} served {counts[most]} requests and {least} served {counts[least]}, where an even share is "
        f"{even:.0f}; a Service balances connections, not requests, and a deployment target addresses each pod evenly",
    )


def _cache_hits(stage: StageResult, server: ServerFigures, target: TargetResult) -> Problem | None:
    from_replies = stage.cache_hit_rate is not None
    observed = stage.cache_hit_rate if from_replies else server.prefix_cache_hit_rate
    if observed is None or not (stage.prompt_tokens and stage.prompt_tokens.mean):
        return None
    planned = stage.planned_cache_hit_rate or 0
    unavoidable = LEAD_TOKENS if target.setup.api == "Completions" else TEMPLATE_TOKENS
    excess = observed - planned - unavoidable / stage.prompt_tokens.mean
    if excess <= NOTABLE_HIT_RATE:
        return None
    # The server's rate also counts others' prompts and, in older releases, a preempted request's second reading.
    certain = from_replies or not (shared_with_others(stage) or server.preemptions)
    return _problem(
        "UnplannedCacheHits",
        certain and excess > MISLEADING_HIT_RATE,
        f"{observed:.0%} of prompt tokens came from the prefix cache where the workload plans {planned:.0%}, which "
        "shortens TTFT; look for repeated prompts, or for a long system prompt that a template or gateway adds",
    )


def _preemptions(server: ServerFigures) -> Problem | None:
    if not server.preemptions:
        return None
    return _problem(
        "Preemptions",
        False,
        f"the KV cache ran out and the server preempted requests {server.preemptions} times, which stalls their "
        "streams; give it more cache memory or lower --max-num-seqs",
    )
