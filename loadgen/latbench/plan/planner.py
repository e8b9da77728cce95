"""Turns stages into the stage groups that workers run."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any
from zlib import crc32

import numpy as np

from latbench.datasets.rows import DEFAULT_OUTPUT_TOKENS
from latbench.errors import BadInput
from latbench.latency import SESSION_METRICS
from latbench.plan.commands import Calibration, Period, RequestTemplate, StageGroup, TraceColumns
from latbench.plan.defaults import is_unsized, planned_length_s, timeout_s
from latbench.plan.input_data import InputData
from latbench.plan.lengths import (
    batch_quantiles,
    image_plan,
    median_of,
    pause_quantiles_ms,
    quantiles_of,
    turn_quantiles,
    weighted_quantiles,
)
from latbench.plan.recorded import describe_in
from latbench.plan.request_classes import classes_in, query_tokens_of
from latbench.plan.requests import FRAMING_TOKENS
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages, limit_violations, mean_rate
from latbench.spec.workload import MAX_TURNS, Conversation, RequestClass

_GAMMA_SHAPES = {None: 1.0, "Poisson": 1.0, "Gamma": 0.5, "Constant": math.inf}
_UNMEASURED_BLOCK_S = 10
_TRACE_TAIL_S = 120


@dataclass
class Planner:
    spec: BenchmarkSpec
    input_data: InputData
    model: str = ""
    extra_body: dict[str, Any] = field(default_factory=dict)
    calibration: Callable[[dict[str, Any], int], Calibration] = lambda body, prompt_tokens: Calibration()
    """Takes a request's body and its usual prompt length."""
    context_tokens: Callable[[str], int | None] = lambda model: None
    keep_ids: bool = False

    def stages(self) -> list[Stage]:
        trace_columns = self.input_data.trace_columns
        if not trace_columns:
            return expand_stages(self.spec.load)
        count = len(np.frombuffer(trace_columns.at_s))
        stages = [Stage.model_construct(name="replay", rate=count / self.input_data.seconds, requests=count)]
        # Its warm-up is a part of the trace, and so within the limit if the trace is.
        for problem in limit_violations(stages, 0, self.spec.workload):
            raise BadInput(f"load.replay: {problem} with duration or speed")
        return stages

    def templates(self, stage: Stage | None) -> list[RequestTemplate]:
        return [self._template(request_class) for request_class in classes_in(self.spec, stage)]

    def stage_group(self, stages: list[Stage], warmup_s: float) -> StageGroup:
        """Period 0 is the warm-up, even if it is empty. `warmup_s` is its minimum length, and 0 means no cool-down."""
        first, last, load = stages[0], stages[-1], self.spec.load
        periods = [self._warmup_period(first, warmup_s)]
        for stage in stages:
            periods.append(self._measured_period(stage, periods[-1].end_s))
        is_flat = len(stages) == 1 and first.ramp_to is None
        window = periods[-1]
        if is_flat and is_unsized(first) and (first.concurrency or warmup_s):
            window.provisional = True
            if window.count:
                window.block_s, window.block_count = window.end_s - window.start_s, window.count
                window.doubling = True
        # Where replies are not streamed, a long wait may be a long reply.
        can_detect_queue = (self.spec.workload.stream or self.spec.workload.is_pooling) and not first.concurrency
        return StageGroup(
            periods,
            timeout_s=timeout_s(load, max(map(self._max_output_tokens, periods))),
            queue_timeout_s=load.abort_when.queue_time.seconds if can_detect_queue else math.inf,
            prefix_salt=secrets.randbits(48),
            keep_ids=self.keep_ids,
            cooldown=self._cooldown_period(last) if warmup_s else None,
            whole_conversations=bool(warmup_s) and is_flat and window.count is not None,
            timing_tolerance=(round(load.timing_tolerance.absolute.ms * 1e6), load.timing_tolerance.relative),
        )

    def _measured_period(self, stage: Stage, start_s: float) -> Period:
        seconds = planned_length_s(self.spec, stage) or math.inf
        period = self._period(stage, "", start_s, seconds)
        if stage.requests:
            period.count = stage.requests
        elif not stage.concurrency:
            period.count = max(1, round(mean_rate(stage) * seconds))
        # Otherwise the conversations that end in time are the shorter ones.
        objectives = [self.spec.objectives, *(each.objectives for each in self.spec.workload.mix or [])]
        judges_sessions = any(goal.metric in SESSION_METRICS for goals in objectives for goal in goals or [])
        period.finish_conversations = bool(stage.requests) or judges_sessions
        period.trace_columns = self.input_data.trace_columns
        return period

    def _warmup_period(self, stage: Stage, seconds: float) -> Period:
        if self.input_data.trace_columns:
            seconds = min(seconds, self.input_data.seconds)
        warmup = self._period(stage, "warm-up", 0, seconds)
        warmup.provisional = bool(seconds and (stage.rate or stage.concurrency))
        if self.input_data.trace_columns:
            self._repeat_trace(warmup, self.input_data.trace_columns, from_s=0)
        elif stage.rate:
            _hold_rate(warmup, stage.rate)
            if stage.rate * seconds < 1:  # The first request must not take longer to come than the warm-up lasts.
                warmup.gamma_shape = math.inf
        return warmup

    def _cooldown_period(self, stage: Stage) -> Period:
        cooldown = self._period(stage, "cool-down", 0, math.inf)
        if self.input_data.trace_columns:
            self._repeat_trace(cooldown, self.input_data.trace_columns, from_s=self.input_data.seconds - _TRACE_TAIL_S)
        elif cooldown.end_rate:
            _hold_rate(cooldown, cooldown.end_rate)
        return cooldown

    def _repeat_trace(self, period: Period, trace_columns: TraceColumns, from_s: float) -> None:
        times_s = np.frombuffer(trace_columns.at_s)
        period.first_row = min(int(np.searchsorted(times_s, from_s)), len(times_s) - 1)
        period.block_count = len(times_s) - period.first_row
        mean_gap_s = self.input_data.seconds / len(times_s)
        period.block_s = max(self.input_data.seconds - float(times_s[period.first_row]), mean_gap_s)

    def _max_output_tokens(self, period: Period) -> int:
        if period.trace_columns:
            return int(np.frombuffer(period.trace_columns.output_tokens, "i4").max())
        asked = [max(template.output_tokens) for template in period.templates if template.output_tokens]
        if len(asked) < len(period.templates):
            rows = self.input_data.rows
            asked += [DEFAULT_OUTPUT_TOKENS, *(row.output_tokens or 0 for row in rows)]
            asked += [turn.output_tokens or 0 for row in rows for turn in row.follow_ups]
        return max(asked)

    def _period(self, stage: Stage, seed_label: str, start_s: float, seconds: float) -> Period:
        weights = [request_class.weight for request_class in classes_in(self.spec, stage)]
        rate = stage.rate or 0
        return Period(
            self.templates(stage),
            class_table=weighted_quantiles(range(len(weights)), weights),
            seed=self.spec.load.seed << 32 | crc32(f"{stage.name} {seed_label}".encode()),
            salt=secrets.randbits(48),
            start_s=start_s,
            end_s=start_s + seconds,
            rate=rate,
            end_rate=rate if stage.ramp_to is None else stage.ramp_to,
            gamma_shape=stage.burstiness or _GAMMA_SHAPES[stage.arrivals],
            concurrency=stage.concurrency or 0,
        )

    def _template(self, request_class: RequestClass) -> RequestTemplate:
        model = request_class.model or self.model
        body = {
            "model": model,
            "stream": None if self.spec.workload.is_pooling else self.spec.workload.stream,
            **(request_class.extra_body or {}),
            **self.extra_body,
        }
        prompt = quantiles_of(request_class.prompt_tokens) if request_class.prompt_tokens else None
        output = quantiles_of(request_class.output_tokens) if request_class.output_tokens else None
        template = RequestTemplate(request_class.name, body, Calibration(), prompt, output)
        template.images = image_plan(request_class.images)
        if self.spec.workload.is_pooling:
            template.output_tokens, template.batch_sizes = [0], batch_quantiles(request_class)
            template.query_tokens = query_tokens_of(self.spec, request_class)
        if prefix := request_class.shared_prefix:
            template.prefix_tokens, template.prefix_groups = prefix.tokens, prefix.groups
        if give_up := request_class.give_up:
            template.give_up_share, template.give_up_ms = give_up.share, pause_quantiles_ms(give_up.after)
        if request_class.conversation or self.input_data.recording:
            _add_conversation(template, request_class)
        _check_thinking_budget(template)
        median_prompt_tokens = 0
        if self.input_data.recording:
            describe_in(template, self.input_data.recording)
            median_prompt_tokens = median_of(template.prompt_tokens or [0])
        elif prompt and not self.input_data.trace_columns:
            median_prompt_tokens = median_of(prompt)
            _check_lengths(template, prompt, self.context_tokens(model))
        template.calibration = self.calibration(body, median_prompt_tokens)
        return template


def _add_conversation(template: RequestTemplate, request_class: RequestClass) -> None:
    conversation = request_class.conversation or Conversation()
    counts = turn_quantiles(request_class) if conversation.turns else [MAX_TURNS]
    template.turn_counts, template.turns, template.mean_turns = counts, counts[-1], fmean(counts)
    template.long_turns = int(np.percentile(counts, 95))
    template.think_ms = pause_quantiles_ms(conversation.think_time)
    template.think_s = fmean(template.think_ms) / 1e3
    template.turn_tokens = quantiles_of(conversation.turn_tokens)
    template.session_header, template.keeps_cookies = conversation.session_header or "", conversation.cookies
    if conversation.previous_response_id:
        template.stored_history = True
        template.body.setdefault("store", True)
    if compaction := conversation.compaction:
        template.compact_at_tokens, template.compact_to_tokens = compaction.at_tokens, compaction.to_tokens


def _check_thinking_budget(template: RequestTemplate) -> None:
    """Preflight sends the usual length, so it would not meet the server's refusal of the shorter ones."""
    match template.body.get("thinking"), template.output_tokens:
        case {"budget_tokens": int(budget)}, [shortest, *_, longest] if shortest <= budget < longest:
            raise BadInput(
                f"outputTokens can be {shortest:,}, but the server needs more than thinking.budget_tokens"
                f" ({budget:,}); give the distribution a higher min"
            )


def _hold_rate(period: Period, rate: float) -> None:
    """Short blocks with an exact count keep unmeasured load close to its rate, however long it turns out to last."""
    period.rate = period.end_rate = rate
    period.block_count = math.ceil(rate * _UNMEASURED_BLOCK_S)
    period.block_s = period.block_count / rate


def _check_lengths(template: RequestTemplate, prompt: list[int], context_tokens: int | None) -> None:
    if template.prefix_tokens >= prompt[-1]:
        raise BadInput(f"sharedPrefix.tokens is part of promptTokens, so it must be less than {prompt[-1]}")
    if template.query_tokens >= prompt[-1]:
        raise BadInput(f"queryTokens is {template.query_tokens} and part of promptTokens, which must be larger")
    if template.batch_sizes and context_tokens and prompt[-1] > context_tokens:
        raise BadInput(
            f"an input can reach {prompt[-1]:,} tokens, but the context of {template.body['model']} is"
            f" {context_tokens:,}; lower promptTokens, or give the distribution a max"
        )
    reply_tokens = max(template.output_tokens or [DEFAULT_OUTPUT_TOKENS])
    later_turn_tokens = max(template.turn_tokens, default=0) + FRAMING_TOKENS
    max_tokens = prompt[-1] + template.turns * reply_tokens + (template.turns - 1) * later_turn_tokens
    cure = "lower promptTokens, outputTokens or turns, or give the distribution a max"
    if template.compact_at_tokens:
        if template.compact_to_tokens <= prompt[-1]:
            raise BadInput(
                f"compaction keeps the first prompt, so toTokens must be more than its {prompt[-1]:,} tokens"
            )
        longest_prompt = max(template.compact_at_tokens, prompt[-1] + later_turn_tokens) + FRAMING_TOKENS
        max_tokens = min(max_tokens, longest_prompt + reply_tokens)
        cure = "lower compaction.atTokens, outputTokens or turnTokens, or give the distribution a max"
    elif template.turns > 1:
        cure += ", or set conversation.compaction"
    # vLLM would shorten the reply and report no error.
    if context_tokens and max_tokens > context_tokens:
        raise BadInput(
            f"prompt and reply can reach {max_tokens:,} tokens,"
            f" but the context of {template.body['model']} is {context_tokens:,}; {cure}"
        )
