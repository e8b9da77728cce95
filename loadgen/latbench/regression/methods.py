"""Which figures can be compared between runs whose releases measured differently.

Method 1 is that of latbench 0.1.0. It warmed up for a fixed time, sent nothing after the window, ran a stage of no
size for 30 s, and timed some events that are not tokens.
"""

import math

from latbench.regression.baseline import value_source
from latbench.regression.changes import method_of
from latbench.regression.history import History, RunRecord, StageMetrics
from latbench.regression.stage_metrics import Part
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages

_METHOD_1_DURATION_S = 30
# Within these, the server was full for nearly all of method 1's window.
MAX_REPLY_SHARE_OF_WARMUP = 1 / 3
MAX_REPLY_SHARE_OF_WINDOW = 0.1
MAX_EDGE_ERROR = 0.04
MAX_FIRST_EVENT_SHARE_OF_REPLY = 0.02
_RATES = {"throughput", "goodput"}
_LATENCIES = {"ttft", "ttfo", "tpot", "itl", "e2e"}
_ALL_BUT_ERRORS = {*_LATENCIES, *_RATES, "capacity"}
_FAILURES_THAT_METHOD_1_MISSED = ("CutShort", "ContentFiltered", "NoAnswer", "Aborted")


def _moved_by_token_rule(stage: StageResult, old: StageMetrics) -> set[str]:
    kinds = {problem.kind for problem in stage.problems}
    moved = set()
    if "EmptyEvents" in kinds:
        moved |= _LATENCIES
    if lengths := stage.output_tokens:
        if lengths.hidden_mean:
            moved |= {"tpot", "throughput"}
        # Method 1 took the first event for one token, however many it held.
        extra_tokens = (stage.client.tokens_per_event or 1) - 1
        if extra_tokens > MAX_FIRST_EVENT_SHARE_OF_REPLY * lengths.mean:
            moved.add("tpot")
    # Method 1 stored no TTFO where no reply had one, just as where it took TTFO for TTFT.
    if "ThinkingAsText" in kinds or ("NoAnswer" in kinds and not stage.ttfo_ms and not old.has_own_ttfo):
        moved.add("ttfo")
    if any(goal.metric in moved for _, goal in stage.goals()):
        moved |= {"goodput", "capacity"}
    if any(error.kind in _FAILURES_THAT_METHOD_1_MISSED for error in stage.errors):
        moved |= {*_ALL_BUT_ERRORS, "errorRate"}
    return moved


def _arrival_lifetime_s(spec: BenchmarkSpec, written: Stage | None, stage: StageResult, old: StageMetrics) -> float:
    """How long a reply or a conversation took. By the baseline, so that a slower server is no excuse."""
    replies_ms = [value for figure in ("e2e.p50", "e2e.p90", "e2e.p95") if (value := old.values.get(figure))]
    reply_ms = max(replies_ms, default=stage.e2e_ms.p95 if stage.e2e_ms else 0)
    shapes = [spec.workload, *(spec.workload.mix or []), written.workload if written else None]
    conversations = [shape.conversation for shape in shapes if shape and shape.conversation]
    lifetimes_s = [each.turns * reply_ms / 1e3 + (each.turns - 1) * each.think_time.seconds for each in conversations]
    return max(lifetimes_s, default=reply_ms / 1e3)


def _edge_error(stage: StageResult, written: Stage | None, lifetime_s: float) -> float:
    """How far the window's edges may have moved method 1's throughput, as a share of it."""
    if stage.load.concurrency:
        # Its window for a number of requests included the time in which the users finished one by one.
        return stage.load.concurrency / written.requests / 2 if written and written.requests else 0
    # It counted completions, so it gained the requests in flight at the start and lost those at the end.
    in_flight = stage.requests.planned * lifetime_s / max(stage.window.seconds, lifetime_s, 1e-3)
    deviation = 0.5 if stage.load.arrivals == "Constant" else math.sqrt(2 * in_flight)
    return 3 * deviation / stage.requests.planned


def _moved_by_steady_state(spec: BenchmarkSpec, stage: StageResult, old: StageMetrics) -> set[str]:
    written = next((each for each in expand_stages(spec.load) if each.name == stage.name), None)
    lifetime_s = _arrival_lifetime_s(spec, written, stage, old)
    window_s = stage.window.seconds
    if written and written.requests and written.concurrency:
        window_s = lifetime_s * written.requests / written.concurrency
    elif written and not (written.requests or written.duration) and abs(window_s - _METHOD_1_DURATION_S) > 1:
        # Each run sent the same seeded requests, so the history's noise does not cover another sample of them.
        return _ALL_BUT_ERRORS
    warmup_s = spec.load.warmup.seconds
    if not warmup_s or stage.load.concurrency == 1:
        return set()
    if lifetime_s > min(MAX_REPLY_SHARE_OF_WARMUP * warmup_s, MAX_REPLY_SHARE_OF_WINDOW * window_s):
        return _ALL_BUT_ERRORS
    return _RATES if _edge_error(stage, written, lifetime_s) > MAX_EDGE_ERROR else set()


def _moved_metrics(spec: BenchmarkSpec, part: Part, old: StageMetrics, old_method: str) -> set[str]:
    if old_method != "1":
        return _ALL_BUT_ERRORS
    stages = part.target.stages if part.target.capacity else [part.stage]
    moved = {metric for stage in stages if stage for metric in _moved_by_token_rule(stage, old)}
    return moved | _moved_by_steady_state(spec, part.stage, old) if part.stage else moved


def without_moved_figures(history: History, entry: RunRecord, parts: list[Part], spec: BenchmarkSpec) -> History:
    """The history with no value for each figure that another method may have read differently on the same server."""
    parts_by_place = {(part.reading.target, part.reading.stage): part for part in parts}

    def comparable(run: RunRecord, old: StageMetrics) -> StageMetrics:
        part, old_method = parts_by_place.get((old.target, old.stage)), method_of(run, old.target)
        if not part or old_method == method_of(entry, old.target):
            return old
        moved = _moved_metrics(spec, part, old, old_method)
        figures = [figure for figure in part.reading.values if figure.partition(".")[0] in moved]
        blanks = dict.fromkeys(figure for figure in figures if value_source(figure, old))
        return old.model_copy(update={"values": old.values | blanks}) if blanks else old

    runs = [run.model_copy(update={"readings": [comparable(run, old) for old in run.readings]}) for run in history.runs]
    return History(runs=runs)
