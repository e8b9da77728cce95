"""Finds the problems that only the server's own figures show, such as other traffic or unplanned cache hits."""

import math

from latbench import engines
from latbench.protocol.apis import APIS, CHAT
from latbench.reasons import ProblemKind
from latbench.result.run import TargetResult
from latbench.result.server import ServerFigures
from latbench.result.stage import Problem, StageResult

MAX_OTHER_REQUESTS = 2
"""So few requests from other clients are likely a health check."""
MAX_OTHER_SHARE = 0.05
MAX_UNPLANNED_HIT_RATE = 0.1
MIN_NOTED_HIT_RATE = 0.02
MIN_CACHED_SHARE_OF_PLAN = 0.75
MIN_LOST_TOKENS = 64
"""A cache holds whole blocks only, so each prompt loses a few tokens."""


def server_problems(stage: StageResult, target: TargetResult) -> list[Problem]:
    server = stage.server or ServerFigures()
    uneven = _uneven_replicas(server, role=None) or _uneven_replicas(server, role="Prefill")
    problems = [_other_traffic(stage), uneven, _cache_hits(stage, server, target), _preemptions(server, target)]
    problems.append(_context_not_cached(stage, server))
    return [problem for problem in problems if problem]


def _problem(kind: ProblemKind, misleads: bool, message: str) -> Problem:
    return Problem.of(kind, message, "NotComparable" if misleads else "Note")


def shared_with_others(stage: StageResult) -> bool:
    """Whether others sent enough requests to change the figures."""
    others = (stage.server and stage.server.other_requests) or 0
    ours = stage.inputs.total if stage.inputs else stage.requests.sent
    return others > max(MAX_OTHER_REQUESTS, MAX_OTHER_SHARE * (others + ours))


def _other_traffic(stage: StageResult) -> Problem | None:
    if not (stage.server and stage.server.other_requests):
        return None
    return _problem(
        ProblemKind.OTHER_TRAFFIC,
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
    idlest = min(counts, key=lambda name: counts[name])
    busiest = max(counts, key=lambda name: counts[name])
    largest_deviation = max(counts[busiest] - even, even - counts[idlest])
    random_routing_sd = math.sqrt(even * (1 - 1 / len(counts)))
    if largest_deviation <= max(even / 4, 4 * random_routing_sd):
        return None
    # It misleads once requests queue on one replica while another has room.
    queued = server.waiting is not None and server.waiting.mean >= 1
    return _problem(
        ProblemKind.UNEVEN_REPLICAS,
        queued and counts[busiest] >= 1.5 * even,
        f"{busiest} served {counts[busiest]} requests and {idlest} served {counts[idlest]}, where an even share is "
        f"{even:.0f}; a Service balances connections, not requests, and a deployment target addresses each pod evenly",
    )


def _cache_hits(stage: StageResult, server: ServerFigures, target: TargetResult) -> Problem | None:
    from_replies = stage.cache_hit_rate is not None
    observed = stage.cache_hit_rate if from_replies else server.prefix_cache_hit_rate
    if observed is None or not (stage.prompt_tokens and stage.prompt_tokens.mean):
        return None
    planned = stage.planned_cache_hit_rate or 0
    shared_tokens = APIS.get(target.setup.api or "", CHAT).max_common_prefix_tokens
    prompts = stage.inputs.mean if stage.inputs else 1
    excess = observed - planned - prompts * shared_tokens / stage.prompt_tokens.mean
    if excess <= MIN_NOTED_HIT_RATE:
        return None
    # The server's rate also counts others' prompts and, in older releases, a preempted request's prompt twice.
    certain = from_replies or not (shared_with_others(stage) or server.preemptions)
    return _problem(
        ProblemKind.UNPLANNED_CACHE_HITS,
        certain and excess > MAX_UNPLANNED_HIT_RATE,
        f"{observed:.0%} of prompt tokens came from the prefix cache where the workload plans {planned:.0%}, which "
        "shortens TTFT; look for repeated prompts, or for a long system prompt that a template or gateway adds",
    )


def _context_not_cached(stage: StageResult, server: ServerFigures) -> Problem | None:
    observed, planned = stage.observed_cache_hit_rate, stage.planned_cache_hit_rate
    if not (stage.turns and stage.prompt_tokens and planned) or observed is None:
        return None
    lost_tokens = (planned - observed) * stage.prompt_tokens.mean
    if observed >= MIN_CACHED_SHARE_OF_PLAN * planned or lost_tokens < MIN_LOST_TOKENS:
        return None
    cure = "give the server more cache memory, and see that its prefix cache is on"
    if len(server.replicas or []) != 1 or server.incomplete:
        cure = f"keep each on one replica with a router and conversation.sessionHeader, or else {cure}"
    return Problem.of(
        ProblemKind.CONTEXT_NOT_CACHED,
        f"{observed:.0%} of prompt tokens came from the prefix cache where conversations repeat {planned:.0%}, so the "
        f"server read {lost_tokens:,.0f} tokens of the mean prompt again; {cure}",
    )


def _preemptions(server: ServerFigures, target: TargetResult) -> Problem | None:
    if not server.preemptions:
        return None
    flags = engines.engine_of(target.setup.server, target.setup.image).flags
    return Problem.of(
        ProblemKind.PREEMPTIONS,
        f"the KV cache ran out and the server preempted requests {server.preemptions} times, which stalls their "
        f"streams; give it more cache memory or lower {flags.batch_size}",
    )
