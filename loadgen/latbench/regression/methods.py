"""Which figures can be compared between runs whose releases measured differently.

Method 1 is that of latbench 0.1.0. It warmed up for a fixed time, sent nothing after the window, ran a stage of no
size for 30 s, and timed some events that are not tokens. It sent requests to pods in a fixed order, kept no cookies,
and searched for a capacity by bisection.
"""

import math

from latbench.latency import METRICS
from latbench.plan.lengths import pause_quantiles_ms
from latbench.reasons import ErrorKind, ProblemKind
from latbench.regression.changes import method_of
from latbench.regression.conditions import stage_named
from latbench.regression.history import History, RunRecord, StageMetrics, metric_of
from latbench.regression.stage_metrics import StageToJudge
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.workload import Conversation

_METHOD_1_DURATION_S = 30
# Within these, the server was full for nearly all of method 1's window.
MAX_REPLY_SHARE_OF_WARMUP = 1 / 3
MAX_REPLY_SHARE_OF_WINDOW = 0.1
MAX_EDGE_ERROR = 0.04
MAX_FIRST_EVENT_SHARE_OF_REPLY = 0.02
_RATES = {"throughput", "goodput"}
_LATENCIES: set[str] = set(METRICS)
_ALL_BUT_ERRORS = {*_LATENCIES, *_RATES, "capacity"}
_FAILURES_THAT_METHOD_1_MISSED = (
    ErrorKind.CUT_SHORT,
    ErrorKind.CONTENT_FILTERED,
    ErrorKind.NO_ANSWER,
    ErrorKind.ABORTED,
)


def _moved_by_token_rule(stage: StageResult, old: StageMetrics) -> set[str]:
    moved = set()
    if stage.has_problem(ProblemKind.EMPTY_EVENTS):
        moved |= _LATENCIES
    if lengths := stage.output_tokens:
        if lengths.hidden_mean:
            moved |= {"tpot", "throughput"}
        # Method 1 took the first event for one token, however many it held.
        extra_tokens = (stage.client.tokens_per_event or 1) - 1
        if extra_tokens > MAX_FIRST_EVENT_SHARE_OF_REPLY * lengths.mean:
            moved.add("tpot")
    # Method 1 stored no TTFO where no reply had one, just as where it took TTFO for TTFT.
    neither_has_ttfo = stage.has_problem(ProblemKind.NO_ANSWER) and not stage.ttfo_ms and not old.has_metric("ttfo")
    if stage.has_problem(ProblemKind.THINKING_AS_TEXT) or neither_has_ttfo:
        moved.add("ttfo")
    if any(objective.metric in moved for _, objective in stage.goals()):
        moved.add("goodput")
    if any(error.kind in _FAILURES_THAT_METHOD_1_MISSED for error in stage.errors):
        moved |= {*_ALL_BUT_ERRORS, "errorRate"}
    return moved


def _conversations(spec: BenchmarkSpec, stage_spec: Stage | None) -> list[Conversation]:
    workloads = [spec.workload, *(spec.workload.mix or []), stage_spec.workload if stage_spec else None]
    return [workload.conversation for workload in workloads if workload and workload.conversation]


def _arrival_lifetime_s(spec: BenchmarkSpec, stage_spec: Stage | None, stage: StageResult, old: StageMetrics) -> float:
    """How long a reply or a conversation took. By the baseline, so that a slower server is no excuse."""
    replies_ms = [value for figure in ("e2e.p50", "e2e.p90", "e2e.p95") if (value := old.values.get(figure))]
    reply_ms = max(replies_ms, default=stage.e2e_ms.p95 if stage.e2e_ms else 0)
    lifetimes_s = [
        (each.usual_turns * reply_ms + (each.usual_turns - 1) * max(pause_quantiles_ms(each.think_time))) / 1e3
        for each in _conversations(spec, stage_spec)
    ]
    return max(lifetimes_s, default=reply_ms / 1e3)


def _edge_error(stage: StageResult, stage_spec: Stage | None, lifetime_s: float) -> float:
    """How far the window's edges may have moved method 1's throughput, as a share of it."""
    if stage.load.concurrency:
        # Its window for a number of requests included the time in which the users finished one by one.
        return stage.load.concurrency / stage_spec.requests / 2 if stage_spec and stage_spec.requests else 0
    # It counted completions, so it gained the requests in flight at the start and lost those at the end.
    in_flight = stage.requests.planned * lifetime_s / max(stage.window.seconds, lifetime_s, 1e-3)
    deviation = 0.5 if stage.load.arrivals == "Constant" else math.sqrt(2 * in_flight)
    return 3 * deviation / stage.requests.planned


def _moved_by_steady_state(spec: BenchmarkSpec, stage: StageResult, old: StageMetrics) -> set[str]:
    stage_spec = stage_named(spec, stage.name)
    lifetime_s = _arrival_lifetime_s(spec, stage_spec, stage, old)
    window_s = stage.window.seconds
    if stage_spec and stage_spec.requests and stage_spec.concurrency:
        window_s = lifetime_s * stage_spec.requests / stage_spec.concurrency
    elif stage_spec and not (stage_spec.requests or stage_spec.duration) and abs(window_s - _METHOD_1_DURATION_S) > 1:
        # Each run sent the same seeded requests, so the history's noise does not cover another sample of them.
        return _ALL_BUT_ERRORS
    warmup_s = spec.load.warmup.seconds
    if not warmup_s or stage.load.concurrency == 1:
        return set()
    if lifetime_s > min(MAX_REPLY_SHARE_OF_WARMUP * warmup_s, MAX_REPLY_SHARE_OF_WINDOW * window_s):
        return _ALL_BUT_ERRORS
    return _RATES if _edge_error(stage, stage_spec, lifetime_s) > MAX_EDGE_ERROR else set()


def _moved_metrics(spec: BenchmarkSpec, current: StageToJudge, old: StageMetrics, old_method: str) -> set[str]:
    # A search repeats its error each night, as its seeds are the same, so the history's noise does not cover another's.
    if old_method != "1" or current.target.capacity:
        return _ALL_BUT_ERRORS
    if not (stage := current.stage):
        return set()
    moved = _moved_by_token_rule(stage, old) | _moved_by_steady_state(spec, stage, old)
    if _conversations(spec, stage_named(spec, stage.name)) and current.target.setup.replicas != 1:
        # A later turn may now reach another pod, which changes how much of its prompt is cached.
        moved |= _ALL_BUT_ERRORS
    return moved


def without_moved_figures(
    history: History, run: RunRecord, to_judge: list[StageToJudge], spec: BenchmarkSpec
) -> History:
    """The history with no value for each figure that another method may have read differently on the same server."""
    by_place = {current.metrics.place: current for current in to_judge}

    def comparable_metrics(old_run: RunRecord, old: StageMetrics) -> StageMetrics:
        current = by_place.get(old.place)
        old_method = method_of(old_run, old.target)
        if not current or old_method == method_of(run, old.target):
            return old
        moved = _moved_metrics(spec, current, old, old_method)
        blanks = {
            figure: None for figure in current.metrics.values if metric_of(figure) in moved and old.key_of(figure)
        }
        return old.model_copy(update={"values": old.values | blanks}) if blanks else old

    runs = []
    for old_run in history.runs:
        stages = [comparable_metrics(old_run, old) for old in old_run.stages]
        runs.append(old_run.model_copy(update={"stages": stages}))
    return History(runs=runs)
