"""When a rate stage's requests are due: one seeded schedule, the same for any number of workers."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from latbench.plan.commands import Period
from latbench.plan.defaults import MAX_WINDOW_S

_CHUNK_SIZE = 1024
_TINY = 1e-300  # keeps a divisor above zero


def _arrival_shares(count: int, gamma_shape: float, seed: int | list[int]) -> Iterator[NDArray[np.float64]]:
    """`count` rising points between 0 and 1 with Gamma-distributed gaps.

    The count is exact, so a stage offers just the rate that was asked for. Gaps scaled to a fixed sum are
    Dirichlet, which lets each chunk take a Beta-distributed part of what is left, with no pass over the whole.
    """
    rng = np.random.default_rng(seed)
    reached = 0.0
    for done in range(0, count, _CHUNK_SIZE):
        size = min(_CHUNK_SIZE, count - done)
        if math.isinf(gamma_shape):
            yield np.arange(done, done + size, dtype=np.float64) / count
            continue
        gaps_left = count + 1 - done - size
        span = (1 - reached) * rng.beta(gamma_shape * size, gamma_shape * gaps_left)
        sums = np.cumsum(rng.gamma(gamma_shape, size=size) + _TINY)
        yield reached + span * (sums / sums[-1])
        reached += span


def _chunks(times_s: NDArray[np.float64]) -> Iterator[NDArray[np.float64]]:
    return (times_s[done : done + _CHUNK_SIZE] for done in range(0, len(times_s), _CHUNK_SIZE))


def grown_block_count(blocks: int, block_s: float) -> int:
    """How many blocks a growing window has after its next step: twice as many, or as many as fit into MAX_WINDOW_S."""
    fitting = math.floor(MAX_WINDOW_S / block_s)
    return min(2 * blocks, fitting) if blocks < fitting else 2 * blocks


def _endless_times(period: Period) -> Iterator[NDArray[np.float64]]:
    """A longer schedule starts with every shorter one, so targets that need different lengths get the same arrivals."""
    blocks_done = 0
    for number in itertools.count():
        blocks = 1
        if period.doubling and blocks_done:
            blocks = grown_block_count(blocks_done, period.block_s) - blocks_done
        start_s, length_s = blocks_done * period.block_s, blocks * period.block_s
        if period.trace_columns:
            recorded_s = np.frombuffer(period.trace_columns.at_s)[period.first_row :]
            yield from (start_s + chunk - recorded_s[0] for chunk in _chunks(recorded_s))
        else:
            seed = [period.seed, number] if number else period.seed
            for share in _arrival_shares(blocks * period.block_count, period.gamma_shape, seed):
                yield start_s + share * length_s
        blocks_done += blocks


def due_times(period: Period) -> Iterator[NDArray[np.float64]]:
    """Seconds from the start of the period, in chunks."""
    if period.block_s:
        yield from _endless_times(period)
        return
    if period.trace_columns:
        yield from _chunks(np.frombuffer(period.trace_columns.at_s))
        return
    first, last = period.rate, period.end_rate
    for share in _arrival_shares(period.count or 0, period.gamma_shape, period.seed):
        # Inverts the integral of a linear rate, in a form that also holds for a flat one.
        rate_then = np.sqrt(first**2 * (1 - share) + last**2 * share)
        elapsed = share * (first + last) / np.maximum(first + rate_then, _TINY)
        yield elapsed * (period.end_s - period.start_s)


def shard(period: Period, worker: int, workers: int) -> Iterator[tuple[float, int]]:
    """One worker's part of the schedule, as pairs of a due time and a request's index."""
    done = 0
    for chunk in due_times(period):
        skip = (worker - done) % workers
        own_times_s = chunk[skip::workers].tolist()
        own_indices = range(done + skip, done + len(chunk), workers)
        yield from zip(own_times_s, own_indices, strict=True)
        done += len(chunk)
