"""When a rate stage's requests are due: one seeded schedule, the same for any number of workers."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from latbench.planning.orders import Segment

_BLOCK = 1024


def _shares(count: int, shape: float, seed: int) -> Iterator[NDArray[np.float64]]:
    """`count` rising points between 0 and 1 with Gamma-distributed gaps.

    The count is exact, so a stage offers just the rate that was asked for. Gaps scaled to a fixed sum are
    Dirichlet, which lets each block take a Beta-distributed part of what is left, with no pass over the whole.
    """
    rng = np.random.default_rng(seed)
    reached = 0.0
    for done in range(0, count, _BLOCK):
        size = min(_BLOCK, count - done)
        if math.isinf(shape):
            yield np.arange(done, done + size, dtype=np.float64) / count
            continue
        span = (1 - reached) * rng.beta(shape * size, shape * (count + 1 - done - size))
        sums = np.cumsum(rng.gamma(shape, size=size) + 1e-300)
        yield reached + span * (sums / sums[-1])
        reached += span


def due_times(segment: Segment) -> Iterator[NDArray[np.float64]]:
    """Seconds from the start of the leg, in blocks."""
    if segment.recording:
        recorded = np.frombuffer(segment.recording.at_s)
        for done in range(0, len(recorded), _BLOCK):
            yield segment.start_s + recorded[done : done + _BLOCK]
        return
    first, last = segment.rate, segment.end_rate
    for share in _shares(segment.count or 0, segment.shape, segment.seed):
        # Inverts the integral of a linear rate, in a form that also holds for a flat one.
        rate_then = np.sqrt(first**2 * (1 - share) + last**2 * share)
        elapsed = share * (first + last) / np.maximum(first + rate_then, 1e-300)
        yield segment.start_s + elapsed * (segment.end_s - segment.start_s)


def deal(segment: Segment, worker: int, workers: int) -> Iterator[tuple[float, int]]:
    """One worker's part of the schedule, as due times with request numbers."""
    done = 0
    for block in due_times(segment):
        skip = (worker - done) % workers
        yield from zip(block[skip::workers].tolist(), range(done + skip, done + len(block), workers), strict=True)
        done += len(block)
