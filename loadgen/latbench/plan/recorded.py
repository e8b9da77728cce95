"""Fits recorded sessions to a model's context and to the administrator's caps, and describes them for planning."""

import random
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from latbench.datasets.rows import SkipCounter
from latbench.datasets.steps import Recording, Step
from latbench.errors import BadInput
from latbench.plan.commands import QUANTILE_COUNT, Quantiles, RequestTemplate
from latbench.plan.requests import FRAMING_TOKENS
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.stages import expand_stages


def _fitting_steps(steps: list[Step], context_tokens: int) -> int:
    for index, step in enumerate(steps):
        framing_tokens = FRAMING_TOKENS * (index if step.added_tokens else 1)
        if step.prompt_tokens + step.output_tokens + framing_tokens > context_tokens:
            return index
    return len(steps)


def fit_recording(recording: Recording, context_tokens: int | None, seed: int) -> tuple[Recording, list[str]]:
    """Ends each session before its first request that is too long, and shuffles them. Also returns notes on that."""
    skips, sessions = SkipCounter(), []
    reason = f"prompt and reply exceed the model's context of {context_tokens or 0:,} tokens"
    for session in recording.sessions:
        count = _fitting_steps(recording.steps_of(session), context_tokens) if context_tokens else session.step_count
        if count < session.step_count:
            skips.add(f"later requests only, where {reason}" if count else reason, session.line)
        if count:
            sessions.append(replace(session, step_count=count))
    if not sessions:
        raise BadInput(f"workload.sessions: no session can be sent, as {reason}")
    random.Random(seed).shuffle(sessions)
    return replace(recording, sessions=sessions), [str(skipped) for skipped in skips.summary()]


def _quantiles(values: list[int]) -> Quantiles:
    """The last is the largest value."""
    found: Quantiles = np.quantile(values, np.linspace(0, 1, QUANTILE_COUNT), method="nearest").tolist()
    return found


def describe_in(template: RequestTemplate, recording: Recording) -> None:
    """Gives the template the file's lengths and pauses. They size warm-ups and timeouts, and no request."""
    steps = [step for session in recording.sessions for step in recording.steps_of(session)[: template.turns]]
    template.is_recorded = True
    template.prompt_tokens = _quantiles([step.prompt_tokens for step in steps])
    template.output_tokens = _quantiles([step.output_tokens for step in steps])
    counts = _quantiles([session.step_count for session in recording.sessions])
    limits = template.turn_counts * (QUANTILE_COUNT // len(template.turn_counts))
    template.mean_turns = fmean(map(min, counts, limits))
    template.long_turns = min(template.long_turns, int(np.percentile(counts, 95)))
    template.turns = min(template.turns, counts[-1])
    template.think_s = fmean([step.pause_s for step in steps if step.after] or [0])


def check_caps(spec: BenchmarkSpec, recording: Recording, max_rate: float | None, max_concurrency: int | None) -> None:
    """The caps count requests, and how many a session makes is known only once its file has been read."""
    stages, search = expand_stages(spec.load), spec.load.search
    rates = [max(stage.rate or 0, stage.ramp_to or 0) for stage in stages]
    concurrencies: list[float] = [stage.concurrency or 0 for stage in stages]
    if search:
        (rates if search.by == "Rate" else concurrencies).append(search.max or np.inf)
    for field, levels, cap, factor in (
        ("rate", rates, max_rate, fmean(session.step_count for session in recording.sessions)),
        ("concurrency", concurrencies, max_concurrency, max(session.max_parallel for session in recording.sessions)),
    ):
        if cap and max(levels, default=0) * factor > cap:
            raise BadInput(
                f"workload.sessions: a session counts as {factor:.4g} requests, so the administrator's cap of {cap:g}"
                f" allows a {field} of {cap / factor:.4g}; set {'load.search.max' if search else field} no higher"
            )
