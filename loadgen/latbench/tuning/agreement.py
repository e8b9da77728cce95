"""Compares two servers' greedy replies to the same prompts. Only digests of the replies are kept."""

import hashlib
import math
from itertools import product
from statistics import fmean, stdev

from latbench.datasets.rows import Row
from latbench.driver import Replies
from latbench.result.tuning import Agreement

PROMPTS = 64
REPLY_TOKENS = 32
BATCH_SIZES = (4, 32)
"""Each prompt is sent once at each concurrency, since the size of a batch alone changes some replies."""
_MIN_PROMPTS = 8
_STANDARD_ERRORS = 2

_TASKS = (
    "Explain {} to a child.",
    "List three facts about {}.",
    "Write a short poem about {}.",
    "What do people often get wrong about {}?",
    "Describe {} in French.",
    "Write a quiz question about {}, with its answer.",
    "Give a JSON object that describes {}.",
    "Write a Python function that has to do with {}.",
)
_TOPICS = (
    "prime numbers",
    "the water cycle",
    "compound interest",
    "the Roman calendar",
    "binary search",
    "baking bread",
    "vaccines",
    "the rules of chess",
)


def prompts_to_compare(dataset: list[Row]) -> list[Row]:
    """A dataset's rows are shuffled by the seed, so every trial gets the same ones."""
    return dataset[:PROMPTS] or [
        Row([{"role": "user", "content": task.format(topic)}], line=line)
        for line, (task, topic) in enumerate(product(_TASKS, _TOPICS))
    ]


def reply_digest(row: Row, text: str) -> str:
    """The prompt is part of it, so that a short reply cannot be guessed from its digest."""
    return hashlib.sha256(repr((row.messages, text)).encode()).hexdigest()[:8]


def agreement(baseline: Replies, candidate: Replies) -> Agreement | None:
    """None if both answered too few of the same prompts.

    Like the baseline with itself, the candidate is compared with the baseline at the other batch size.
    """
    pairs = [(baseline[line], candidate[line]) for line in baseline.keys() & candidate.keys()]
    if len(pairs) < _MIN_PROMPTS:
        return None
    with_itself = [float(first[0] == first[1]) for first, _ in pairs]
    with_candidate = [fmean([first[0] == other[1], first[1] == other[0]]) for first, other in pairs]
    shortfalls = [own - other for own, other in zip(with_itself, with_candidate, strict=True)]
    return Agreement(
        prompts=len(pairs),
        share=fmean(with_candidate),
        baseline_share=fmean(with_itself),
        differs=fmean(shortfalls) > _STANDARD_ERRORS * stdev(shortfalls) / math.sqrt(len(pairs)),
    )
