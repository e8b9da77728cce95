"""Turns stages into the legs that workers run."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import numpy as np

from latbench.errors import BadInput
from latbench.planning.calls import DEFAULT_OUTPUT_TOKENS
from latbench.planning.lengths import table_of, weighted_table
from latbench.planning.material import Material
from latbench.planning.orders import Fit, Leg, Mold, Segment
from latbench.planning.shapes import classes_in
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages, length_s, mean_rate, overreach
from latbench.spec.workload import RequestClass

_SHAPES = {None: 1.0, "Poisson": 1.0, "Gamma": 0.5, "Constant": math.inf}


@dataclass
class Planner:
    spec: BenchmarkSpec
    material: Material
    model: str = ""
    extra_body: dict[str, Any] = field(default_factory=dict)
    fit: Callable[[dict[str, Any], int], Fit] = lambda body, prompt_tokens: Fit()
    context: Callable[[str], int | None] = lambda model: None
    keep_ids: bool = False
    idle_ttft_s: float = 0

    def stages(self) -> list[Stage]:
        if not (recording := self.material.recording):
            return expand_stages(self.spec.load)
        count, seconds = len(recording.at_s) // 8, self.material.seconds
        stages = [Stage.model_construct(name="replay", rate=count / seconds, requests=count)]
        # Its warm-up is a part of the trace, and so within the limit if the trace is.
        for problem in overreach(stages, 0, self.spec.workload):
            raise BadInput(f"load.replay: {problem} with duration or speed")
        return stages

    def molds(self, stage: Stage | None) -> list[Mold]:
        return [self._mold(shape) for shape in classes_in(self.spec, stage)]

    def leg(self, stages: list[Stage], warmup_s: float) -> Leg:
        """Segment 0 is the warm-up, even if it is empty."""
        first, load = stages[0], self.spec.load
        warmup = self._segment(first, "warm-up", 0, warmup_s)
        if warmup.recording:
            warmup.end_s = min(warmup_s, self.material.seconds)
            warmup.count = int(np.searchsorted(np.frombuffer(warmup.recording.at_s), warmup.end_s))
            warmup.recording = warmup.recording.first(warmup.count)
        elif not first.concurrency:
            warmup.end_rate, warmup.count = warmup.rate, math.ceil(warmup.rate * warmup_s)
        segments = [warmup]
        for stage in stages:
            seconds = length_s(stage) or math.inf
            segments.append(segment := self._segment(stage, "", segments[-1].end_s, seconds))
            segment.count = stage.requests or (None if stage.concurrency else max(1, round(mean_rate(stage) * seconds)))
            segment.finish_conversations = bool(stage.requests)
        # Where replies are not streamed, a long wait may be a long reply.
        patience_s = load.abort_when.queue_time.seconds + self.idle_ttft_s
        queue_shows = self.spec.workload.stream and not first.concurrency
        return Leg(
            segments,
            chat=self.spec.workload.api == "Chat",
            timeout_s=load.timeout.seconds,
            patience_s=patience_s if queue_shows else math.inf,
            prefix_salt=secrets.randbits(48),
            keep_ids=self.keep_ids,
        )

    def _segment(self, stage: Stage, part: str, start_s: float, seconds: float) -> Segment:
        weights = [shape.weight for shape in classes_in(self.spec, stage)]
        return Segment(
            self.molds(stage),
            picks=weighted_table(range(len(weights)), weights),
            seed=self.spec.load.seed << 32 | crc32(f"{stage.name} {part}".encode()),
            salt=secrets.randbits(48),
            start_s=start_s,
            end_s=start_s + seconds,
            rate=stage.rate or 0,
            end_rate=(stage.rate or 0) if stage.ramp_to is None else stage.ramp_to,
            shape=stage.burstiness or _SHAPES[stage.arrivals],
            concurrency=stage.concurrency or 0,
            recording=self.material.recording,
        )

    def _mold(self, shape: RequestClass) -> Mold:
        model = shape.model or self.model
        body = {"model": model, "stream": self.spec.workload.stream, **(shape.extra_body or {}), **self.extra_body}
        prompt = table_of(shape.prompt_tokens) if shape.prompt_tokens else None
        mold = Mold(shape.name, body, Fit(), prompt, table_of(shape.output_tokens) if shape.output_tokens else None)
        if prefix := shape.shared_prefix:
            mold.prefix_tokens, mold.prefix_groups = prefix.tokens, prefix.groups
        if talk := shape.conversation:
            mold.turns, mold.think_s, mold.turn_tokens = talk.turns, talk.think_time.seconds, table_of(talk.turn_tokens)
        typical = 0
        if prompt and not self.material.recording:
            typical = prompt[len(prompt) // 2]
            _check_lengths(mold, prompt, self.context(model))
        mold.fit = self.fit(body, typical)
        return mold


def _check_lengths(mold: Mold, prompt: list[int], context: int | None) -> None:
    if mold.prefix_tokens >= prompt[-1]:
        raise BadInput(f"sharedPrefix.tokens is part of promptTokens, so it must be less than {prompt[-1]}")
    reply = max(mold.output_tokens or [DEFAULT_OUTPUT_TOKENS])
    longest = prompt[-1] + mold.turns * reply + (mold.turns - 1) * (max(mold.turn_tokens, default=0) + 16)
    # vLLM would cut the reply short without a word.
    if context and longest > context:
        raise BadInput(
            f"prompt and reply can reach {longest:,} tokens, but the context of {mold.body['model']} is {context:,};"
            " lower promptTokens, outputTokens or turns, or give the distribution a max"
        )
