"""Makes the inputs of an Embeddings or a Rerank request."""

from random import Random

from latbench.datasets.rows import Message, plain_text
from latbench.plan.commands import Quantiles, RequestTemplate, WorkerConfig
from latbench.plan.prompts import passage, tag
from latbench.protocol.pooling import QUERY_ROLE
from latbench.spec.workload import MAX_BATCH_SIZE

_NUMBERS_PER_REQUEST = MAX_BATCH_SIZE + 1


def batch_of(
    template: RequestTemplate, lengths: Quantiles | None, seed: int, number: int, worker_config: WorkerConfig
) -> tuple[list[Message], int]:
    """The query, if any, and then the inputs, with their planned tokens. Without `lengths`, each input is a row."""
    draws = Random(seed)
    count = draws.choice(template.batch_sizes)
    calibration = template.calibration
    query_number = number * _NUMBERS_PER_REQUEST
    query_words = max(1, round(template.query_tokens / calibration.tokens_per_word)) if template.query_tokens else 0
    messages: list[Message] = []
    if query_words:
        messages.append({"role": QUERY_ROLE, "content": passage(query_number, query_words)})
    drawn_lengths = draws.choices(lengths, k=count) if lengths else []
    for position in range(count):
        input_number = query_number + 1 + position
        if drawn_lengths:
            words = round((drawn_lengths[position] - calibration.overhead_tokens) / calibration.tokens_per_word)
            text = passage(input_number, max(1, words - query_words))
        else:
            text = plain_text(draws.choice(worker_config.rows).messages)
            text = text if worker_config.verbatim else f"{tag(input_number)}\n{text}"
        messages.append({"role": "user", "content": text})
    return messages, sum(drawn_lengths)
