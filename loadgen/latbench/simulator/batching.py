"""Continuous batching, after vLLM's scheduler. It reads no clock, so it runs in real or virtual time."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from latbench.simulator.cache import Cache, Lease

STEP_TOKENS = 2048  # vLLM's max_num_batched_tokens on GPUs under 70 GiB


@dataclass(frozen=True)
class Hardware:
    step_ms: float = 10.0
    sequence_ms: float = 0.05
    prefill_token_ms: float = 0.0375
    slowdown: float = 1.0
    max_num_seqs: int = 256
    kv_tokens: int = 262_144
    draft_tokens: int = 0
    acceptance: float = 1.0
    max_num_batched_tokens: int = STEP_TOKENS
    graph_size: int = 1
    context_token_ms: float = 0.0
    prefill_ms: float = 0.0


@dataclass(slots=True, eq=False)
class Request:
    """Prompt and output together must fit the KV cache. Times are NaN until they happen."""

    arrived_s: float
    prompt_tokens: int
    output_tokens: int
    lease: Lease = field(default_factory=Lease)
    cached_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    admissions: int = 0
    scheduled_s: float = float("nan")
    first_token_s: float = float("nan")
    last_token_s: float = float("nan")
    is_pooled: bool = False
    """Whether its one output is a vector or a score, and no token."""

    @property
    def known_tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens

    @property
    def finished(self) -> bool:
        return self.generated_tokens == self.output_tokens


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    busy_s: float = 0.0


class Engine:
    """Append to `waiting` in order of arrival. While `busy`, call `begin_step`, and `end_step` at the time it gave."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.cache = Cache(hardware.kv_tokens)
        self.totals = Totals()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.now_s = 0.0
        self._batch: dict[Request, int] = {}

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def abort(self, request: Request) -> None:
        (self.running if request.lease.blocks else self.waiting).remove(request)
        self._batch.pop(request, None)
        self.cache.release(request.lease)

    def begin_step(self) -> float:
        """Choose the next batch, and return when its step ends."""
        if not self.running:
            self.now_s = max(self.now_s, self.waiting[0].arrived_s)
        preemptions = self.totals.preemptions
        budget = self._continue_running(max(self.hardware.max_num_batched_tokens, self.hardware.max_num_seqs))
        if self.totals.preemptions == preemptions:
            self._admit_waiting(budget)
        step_s = self._step_ms() * self.hardware.slowdown / 1000
        self.totals.busy_s += step_s
        self.now_s += step_s
        return self.now_s

    def end_step(self) -> list[Request]:
        """Return the requests that gained tokens."""
        advanced = []
        for request, tokens in self._batch.items():
            request.computed_tokens += tokens
            self.cache.share(request.lease, request.computed_tokens)
            if request.computed_tokens == request.known_tokens:
                self._generate(request)
                advanced.append(request)
                if request.finished:
                    self.running.remove(request)
                    self.cache.release(request.lease)
        self._batch.clear()
        return advanced

    def _step_ms(self) -> float:
        speed, sequences = self.hardware, len(self._batch)
        padded_sequences = math.ceil(sequences / speed.graph_size) * speed.graph_size
        step_ms = speed.step_ms + speed.sequence_ms * padded_sequences
        if prefill_tokens := sum(self._batch.values()) - sequences:
            step_ms += speed.prefill_ms + speed.prefill_token_ms * prefill_tokens
        if speed.context_token_ms:
            step_ms += speed.context_token_ms * sum(request.computed_tokens for request in self._batch)
        return step_ms

    def _continue_running(self, budget: int) -> int:
        for request in self.running:  # Preemption shortens the list from its far end.
            tokens = min(request.known_tokens - request.computed_tokens, budget)
            while not self.cache.grow(request.lease, request.computed_tokens + tokens):
                newest = self.running.pop()
                self.cache.release(newest.lease)
                self.waiting.appendleft(newest)
                self.totals.preemptions += 1
                if newest is request:
                    return budget
            self._batch[request] = tokens
            budget -= tokens
        return budget

    def _admit_waiting(self, budget: int) -> None:
        while budget and self.waiting and len(self.running) < self.hardware.max_num_seqs:
            request = self.waiting[0]
            if request.arrived_s > self.now_s:
                return
            request.computed_tokens = self.cache.adopt(request.lease, request.known_tokens)
            if not self.cache.grow(request.lease, request.known_tokens):
                self.cache.release(request.lease)
                return
            if not request.admissions:
                request.scheduled_s, request.cached_tokens = self.now_s, request.computed_tokens
            request.admissions += 1
            self.running.append(self.waiting.popleft())
            self._batch[request] = min(request.known_tokens - request.computed_tokens, budget)
            budget -= self._batch[request]

    def _generate(self, request: Request) -> None:
        totals, accepted = self.totals, 0
        if not request.generated_tokens:
            request.first_token_s = self.now_s
            totals.prompt_tokens += request.prompt_tokens
            totals.cached_tokens += request.cached_tokens
        elif drafted := min(self.hardware.draft_tokens, request.output_tokens - request.generated_tokens - 1):
            totals.drafts += 1
            totals.draft_tokens += drafted
            accepted = min(drafted, int(totals.draft_tokens * self.hardware.acceptance) - totals.accepted_tokens)
            totals.accepted_tokens += accepted
        request.computed_tokens += accepted
        request.generated_tokens += 1 + accepted
        totals.generated_tokens += 0 if request.is_pooled else 1 + accepted
        request.last_token_s = self.now_s


def serve_in_virtual_time(hardware: Hardware, requests: Iterable[Request]) -> Totals:
    """Serve requests, given in order of arrival, and leave their times in them."""
    engine = Engine(hardware)
    engine.waiting.extend(requests)
    while engine.busy:
        engine.begin_step()
        engine.end_step()
    return engine.totals
