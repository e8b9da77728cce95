"""What a search's model needs from the spec and from each probe's records, and which searches it does not cover."""

import math
from collections.abc import Iterator

import numpy as np

from latbench.analysis.group_run import GroupRun
from latbench.analysis.warnings import one_piece_count
from latbench.capacity.evidence import ProbeOutcome
from latbench.latency import LATENCIES
from latbench.performance.prediction import Goal
from latbench.performance.simulation import MAX_PERCENTILE, MODELLED_METRICS, Requests
from latbench.performance.steps import DoesNotFit, Observation, observe
from latbench.plan.request_classes import all_classes, has_conversations, has_images
from latbench.reasons import ProblemKind
from latbench.result.capacity import ClassLengths
from latbench.result.formatting import percentile_name
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.objective import Objective

MAX_FAILED_SHARE = 0.002
_MAX_ONE_PIECE_SHARE = 0.05
"""A short reply now and then comes in one piece from any server, and the others still show its steps."""
_MAX_LENGTH_ERROR = 0.01


def named_objectives(spec: BenchmarkSpec) -> Iterator[tuple[str, Objective, int | None]]:
    """Each objective with its name, and the class of requests that it is for."""
    for goal in spec.objectives or []:
        yield f"{percentile_name(goal.metric, goal.percentile, None)} within {goal.max}", goal, None
    for class_index, request_class in enumerate(spec.workload.mix or []):
        for goal in request_class.objectives or []:
            name = percentile_name(goal.metric, goal.percentile, request_class.name)
            yield f"{name} within {goal.max}", goal, class_index


def goals_of(spec: BenchmarkSpec) -> list[Goal]:
    return [
        Goal(name, goal.metric, goal.percentile, goal.max.ms, class_index)
        for name, goal, class_index in named_objectives(spec)
    ]


def why_not_covered(spec: BenchmarkSpec) -> str | None:
    if spec.workload.is_pooling:
        return f"the model does not cover {spec.workload.api}"
    if not spec.workload.is_streamed:
        return "replies that are not streamed have no token times to fit a model to"
    if has_images(spec):
        return "the model does not cover images"
    if has_conversations(spec):
        return "the model does not cover conversations"
    if any(request_class.give_up for request_class in all_classes(spec)):
        return "the model does not cover clients that give up"
    for goal in goals_of(spec):
        if goal.metric not in MODELLED_METRICS:
            return f"the model does not predict {LATENCIES[goal.metric].label}"
        if goal.percentile > MAX_PERCENTILE:
            return f"the model predicts no percentile above p{MAX_PERCENTILE}"
    return None


def stated_kv_tokens(cache_config: dict[str, str] | None) -> int | None:
    factors = [(cache_config or {}).get(label, "") for label in ("num_gpu_blocks", "block_size")]
    return math.prod(map(int, factors)) if all(factor.isdecimal() for factor in factors) else None


def _refuse_unless_usable(outcome: ProbeOutcome, group_run: GroupRun, result: StageResult) -> None:
    records = group_run.record_store.records
    # A burst's own figures decide nothing, and later probes check the model that its token times give.
    if not outcome.valid and outcome.probe.purpose != "Ramp":
        raise DoesNotFit("a probe was invalid")
    if result.has_problem(ProblemKind.ABANDONED):
        raise DoesNotFit("the model's capacity overloaded the server")
    if not len(records) or (~records["ok"]).mean() > MAX_FAILED_SHARE:
        raise DoesNotFit("requests failed, which the model does not predict")
    many_in_one_piece = one_piece_count(records[records["ok"]]) > _MAX_ONE_PIECE_SHARE * len(records)
    if result.has_problem(ProblemKind.STREAM_BUFFERED) or many_in_one_piece or records["hidden_tokens"].any():
        raise DoesNotFit("tokens do not reach the client as they are made")


def observation_of(outcome: ProbeOutcome, group_run: GroupRun, result: StageResult) -> Observation:
    """Raises DoesNotFit."""
    _refuse_unless_usable(outcome, group_run, result)
    everything, token_times_ms = group_run.record_store.records, group_run.record_store.token_times_ms()
    if token_times_ms is None:
        raise DoesNotFit("a probe had too many tokens to keep their times")
    events_ms = np.split(token_times_ms, np.cumsum(everything["events"])[:-1])
    chosen = np.flatnonzero(everything["ok"] & (everything["events"] > 0))
    chosen = chosen[np.argsort(everything["start_s"][chosen])]
    records = everything[chosen]
    prompt_tokens = np.where(records["prompt_tokens"] > 0, records["prompt_tokens"], records["planned_prompt_tokens"])
    cached_tokens = np.where(records["cached_tokens"] >= 0, records["cached_tokens"], records["reusable_tokens"])
    requests = Requests(
        sent_s=records["start_s"].copy(),
        prompt_tokens=prompt_tokens.clip(min=1).astype(np.int64),
        cached_tokens=np.minimum(cached_tokens, prompt_tokens).astype(np.int64),
        output_tokens=records["output_tokens"].clip(min=1).astype(np.int64),
        decode_steps=records["events"].astype(np.int64) - 1,
        class_index=records["class_index"].astype(np.int64),
    )
    events_s = [everything["start_s"][index] + events_ms[index].astype(np.float64) / 1e3 for index in chosen]
    return observe(requests, records["period"] == 1, events_s)


def planned_lengths(group_run: GroupRun) -> list[ClassLengths] | None:
    """The tables that the workload draws from. None where a dataset or the server decides a length."""
    period, records = group_run.stage_group.periods[1], group_run.record_store.records
    classes = []
    for class_index, template in enumerate(period.templates):
        if not (template.prompt_tokens and template.output_tokens):
            return None
        own = records[records["ok"] & (records["class_index"] == class_index)]
        planned_output = own["planned_output_tokens"].sum()
        if abs(own["output_tokens"].sum() - planned_output) > _MAX_LENGTH_ERROR * planned_output:
            return None
        # The server's own count of a prompt can differ a little from the plan.
        counted = own[own["prompt_tokens"] > 0]
        factor = counted["prompt_tokens"].sum() / counted["planned_prompt_tokens"].sum() if len(counted) else 1
        classes.append(
            ClassLengths(
                weight=max(period.class_table.count(class_index), 0.5),
                prompt_tokens=[max(1, round(factor * tokens)) for tokens in template.prompt_tokens],
                cached_tokens=[0],
                output_tokens=template.output_tokens,
            )
        )
    return classes
