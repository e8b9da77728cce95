"""Turns stages into the legs that workers run."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import numpy as np

from latbench.errors import BadInput
from latbench.plan.commands import Fit, Leg, Mold, Recording, Segment
from latbench.plan.defaults import is_unsized, planned_length_s, timeout_s
from latbench.plan.input_data import Material
from latbench.plan.lengths import table_of, weighted_table
from latbench.plan.request_classes import classes_in
from latbench.plan.requests import DEFAULT_OUTPUT_TOKENS
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages, mean_rate, overreach
from latbench.spec.workload import RequestClass

_SHAPES = {None: 1.0, "Poisson": 1.0, "Gamma": 0.5, "Constant": math.inf}
_UNMEASURED_BLOCK_S = 10
_TRACE_TAIL_S = 120


@dataclass
class Planner:
    spec: BenchmarkSpec
    material: Material
    model: str = ""
    extra_body: dict[str, Any] = field(default_factory=dict)
    fit: Callable[[dict[str, Any], int], Fit] = lambda body, prompt_tokens: Fit()
    context: Callable[[str], int | None] = lambda model: None
    keep_ids: bool = False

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
        """Segment 0 is the warm-up, even if it is empty. `warmup_s` is its least length, and 0 means no cool-down."""
        first, last, load = stages[0], stages[-1], self.spec.load
        segments = [self._warmup(first, warmup_s)]
        for stage in stages:
            segments.append(self._measured(stage, segments[-1].end_s))
        is_flat = len(stages) == 1 and first.ramp_to is None
        window = segments[-1]
        if is_flat and is_unsized(first) and (first.concurrency or warmup_s):
            window.provisional = True
            if window.count:
                window.block_s, window.block_count = window.end_s - window.start_s, window.count
                window.doubling = True
        # Where replies are not streamed, a long wait may be a long reply.
        queue_shows = self.spec.workload.stream and not first.concurrency
        return Leg(
            segments,
            chat=self.spec.workload.api == "Chat",
            timeout_s=timeout_s(load, max(map(self._max_output_tokens, segments))),
            patience_s=load.abort_when.queue_time.seconds if queue_shows else math.inf,
            prefix_salt=secrets.randbits(48),
            keep_ids=self.keep_ids,
            cooldown=self._cooldown(last) if warmup_s else None,
            whole_conversations=bool(warmup_s) and is_flat and window.count is not None,
            timing_tolerance=(round(load.timing_tolerance.absolute.ms * 1e6), load.timing_tolerance.relative),
        )

    def _measured(self, stage: Stage, start_s: float) -> Segment:
        seconds = planned_length_s(self.spec, stage) or math.inf
        segment = self._segment(stage, "", start_s, seconds)
        segment.count = stage.requests or (None if stage.concurrency else max(1, round(mean_rate(stage) * seconds)))
        segment.finish_conversations = bool(stage.requests)
        segment.recording = self.material.recording
        return segment

    def _warmup(self, stage: Stage, seconds: float) -> Segment:
        if self.material.recording:
            seconds = min(seconds, self.material.seconds)
        warmup = self._segment(stage, "warm-up", 0, seconds)
        warmup.provisional = bool(seconds and (stage.rate or stage.concurrency))
        if self.material.recording:
            self._repeat_trace(warmup, self.material.recording, from_s=0)
        elif stage.rate:
            _hold_rate(warmup, stage.rate)
            if stage.rate * seconds < 1:  # The first request must not take longer to come than the warm-up lasts.
                warmup.shape = math.inf
        return warmup

    def _cooldown(self, stage: Stage) -> Segment:
        cooldown = self._segment(stage, "cool-down", 0, math.inf)
        if self.material.recording:
            self._repeat_trace(cooldown, self.material.recording, from_s=self.material.seconds - _TRACE_TAIL_S)
        elif cooldown.end_rate:
            _hold_rate(cooldown, cooldown.end_rate)
        return cooldown

    def _repeat_trace(self, segment: Segment, recording: Recording, from_s: float) -> None:
        times_s = np.frombuffer(recording.at_s)
        segment.first_row = min(int(np.searchsorted(times_s, from_s)), len(times_s) - 1)
        segment.block_count = len(times_s) - segment.first_row
        mean_gap_s = self.material.seconds / len(times_s)
        segment.block_s = max(self.material.seconds - float(times_s[segment.first_row]), mean_gap_s)

    def _max_output_tokens(self, segment: Segment) -> int:
        if segment.recording:
            return int(np.frombuffer(segment.recording.output_tokens, "i4").max())
        asked = [max(mold.output_tokens) for mold in segment.molds if mold.output_tokens]
        if len(asked) < len(segment.molds):
            rows = self.material.rows
            asked += [DEFAULT_OUTPUT_TOKENS, *(row.output_tokens or 0 for row in rows)]
            asked += [turn.output_tokens or 0 for row in rows for turn in row.follow_ups]
        return max(asked)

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


def _hold_rate(segment: Segment, rate: float) -> None:
    """Short blocks with an exact count keep unmeasured load close to its rate, however long it turns out to last."""
    segment.rate = segment.end_rate = rate
    segment.block_count = math.ceil(rate * _UNMEASURED_BLOCK_S)
    segment.block_s = segment.block_count / rate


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
