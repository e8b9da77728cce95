"""How long a run should take, and what it should cost, before it starts.

The compare chart's templates/_estimate.tpl repeats this for searches, with the constants that `chart_constants` gives.
"""

import math
from collections.abc import Iterator

from latbench.capacity.model_input import why_not_covered
from latbench.engines import ENGINES
from latbench.performance.simulation import MAX_PERCENTILE, MODELLED_METRICS
from latbench.plan.defaults import planned_length_s
from latbench.plan.sizing import longest_s
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.gate import MIN_ROUNDS
from latbench.spec.load import Stage
from latbench.spec.managed import ManagedServer
from latbench.spec.search import Search
from latbench.spec.stages import first_stage_group
from latbench.spec.tune_grid import MAX_REPLICAS
from latbench.tuning.choice import MAX_CONFIRMATIONS, MAX_TRIALS, SCREENING_TOLERANCE
from latbench.verdict.budget import charges_for_requests, gpus_of

STARTUP_S = 5 * 60
"""Assumed for a managed server: pulling its image, and loading its model."""
MODELLED_SEARCH_S = 12 * 60
MEASURED_SEARCH_S = 3 * 3600
"""Both are for the default tolerance."""
MIN_SEARCH_SHARE = 0.25
"""However wide its tolerance, a search takes this share of the default's time."""
RESTART_S = 90
"""Assumed for each further trial of a tuned server, which has its node, its image and its weights."""
USUAL_CONFIRMATIONS = 3
USUAL_ROUNDS = 13
"""With a baseline target, at 2% noise between rounds."""


def expected_search_s(spec: BenchmarkSpec, search: Search, gave_up_model: bool = False) -> float:
    is_modelled = search.by == "Rate" and not why_not_covered(spec) and not gave_up_model
    share = max((Search().tolerance / search.tolerance) ** 2, MIN_SEARCH_SHARE)
    return min((MODELLED_SEARCH_S if is_modelled else MEASURED_SEARCH_S) * share, search.time_limit.seconds)


def expected_stages_s(spec: BenchmarkSpec, stages: list[Stage]) -> float | None:
    """With their warm-ups. None if the server's speed decides."""
    total_s = 0.0
    while stages:
        group = first_stage_group(stages)
        stages = stages[len(group) :]
        lengths_s = [planned_length_s(spec, stage) for stage in group]
        if None in lengths_s:
            return None
        total_s += spec.load.warmup.seconds + sum(filter(None, lengths_s))
    return total_s or None


def _expected_screenings(server: ManagedServer) -> int:
    """One for each other combination of the settings that change a step's time. The tuner may skip some."""
    combinations = math.prod(len(axis.values) for axis in server.tune_axes if not axis.limit)
    return min(combinations - 1, MAX_TRIALS - MAX_CONFIRMATIONS)


def _further_trials_s(spec: BenchmarkSpec, search: Search, screenings: int) -> float:
    """What tuning adds to one search."""
    screening = search.model_copy(update={"tolerance": max(search.tolerance, SCREENING_TOLERANCE)})
    confirmations_s = (USUAL_CONFIRMATIONS - 1) * (RESTART_S + expected_search_s(spec, search))
    return confirmations_s + screenings * (RESTART_S + expected_search_s(spec, screening))


def _may_confirm_regression(spec: BenchmarkSpec, is_scheduled: bool) -> bool:
    has_history = is_scheduled or bool(spec.baseline and not spec.baseline_target)
    return has_history and spec.gate_settings.confirm


def _line(title: str, expected: float | None, most: float, budget: float | None, unit: str = "") -> str:
    about = "" if expected is None else f"about {expected:.2f}{unit}, and "
    if budget and budget < most:
        too_low = " That is likely to stop the run early." if expected and budget < expected else ""
        return f"{title}: {about}at most {budget:.2f}{unit}, which is the budget.{too_low}"
    return f"{title}: {about}up to {most:.2f}{unit} at the time limits."


def estimate_lines(spec: BenchmarkSpec, stages: list[Stage], is_scheduled: bool = False) -> Iterator[str]:
    """The expected and the most GPU time and cost. `stages` is empty for a search, or where they are not known."""
    search, budget = spec.load.search, spec.budget
    load_s = expected_search_s(spec, search) if search else expected_stages_s(spec, stages)
    max_load_s = search.time_limit.seconds if search else longest_s(spec)
    hours = max_hours = cost = max_cost = 0.0
    tuned, rounds, rounds_s = [], min(USUAL_ROUNDS, spec.max_rounds), 0.0
    for target in spec.targets:
        max_startup_s = 2 * target.managed.startup_timeout.seconds if target.managed else 0
        gpus = gpus_of(spec, target)
        price = (target.price and target.price.per_gpu_hour) or 0
        expected_s = min(STARTUP_S, max_startup_s) + (load_s or 0)
        expected_s += (rounds - 1) * (min(RESTART_S, max_startup_s) + (load_s or 0))
        max_measurements = spec.max_rounds
        rounds_s += expected_s
        if search and target.managed and target.managed.tune:
            screenings = _expected_screenings(target.managed)
            expected_s += _further_trials_s(spec, search, screenings)
            max_measurements *= MAX_TRIALS
            trials = screenings + USUAL_CONFIRMATIONS
            tuned.append(f"Tuning {target.name}: about {trials} trials in {math.ceil(expected_s / 60)} minutes.")
        if _may_confirm_regression(spec, is_scheduled):
            max_measurements += 1
        most_s = max_measurements * (max_startup_s + max_load_s)
        expected, most = gpus * expected_s / 3600, gpus * most_s / 3600
        hours += expected
        max_hours += most
        cost += price * expected
        max_cost += price * most
    if spec.baseline_target:
        minutes = f", in {math.ceil(rounds_s / 60)} minutes altogether" if load_s else ""
        yield (
            f"Rounds: each target is measured {MIN_ROUNDS} to {spec.max_rounds} times, in turns;"
            f" usually about {rounds} times{minutes}."
        )
    if max_hours:
        yield _line("GPU hours", load_s and hours, max_hours, budget.gpu_hours if budget else None)
    if max_cost:
        unit = f" {spec.currency}" if spec.currency else ""
        yield _line("Cost of the GPUs", load_s and cost, max_cost, budget.cost if budget else None, unit)
    yield from tuned
    if copies := [t.name for t in spec.targets if t.managed and not (t.managed.model or t.managed.gpus)]:
        yield f"This counts one GPU a replica for {', '.join(copies)}. A copy has as many as its original."
    if charged := [target.name for target in spec.targets if charges_for_requests(target.price)]:
        yield f"The prices of requests and tokens are not estimated: {', '.join(charged)}."


def chart_constants() -> dict[str, object]:
    search = Search()
    return {
        "startupSeconds": STARTUP_S,
        "modelledSearchSeconds": MODELLED_SEARCH_S,
        "measuredSearchSeconds": MEASURED_SEARCH_S,
        "minSearchShare": MIN_SEARCH_SHARE,
        "modelledMetrics": sorted(MODELLED_METRICS),
        "maxPercentile": MAX_PERCENTILE,
        "tolerance": search.tolerance,
        "timeLimit": search.time_limit,
        "startupTimeout": ManagedServer.model_fields["startup_timeout"].default,
        "restartSeconds": RESTART_S,
        "usualConfirmations": USUAL_CONFIRMATIONS,
        "screeningTolerance": SCREENING_TOLERANCE,
        "maxScreenings": MAX_TRIALS - MAX_CONFIRMATIONS,
        "maxTrials": MAX_TRIALS,
        "maxReplicas": MAX_REPLICAS,
        "flags": {
            launch.name: {
                "batch": [engine.flags.batch_size, engine.flags.batch_tokens],
                "parallel": [launch.config_flag, *(flag for each in launch.parallel_flags.values() for flag in each)],
            }
            for engine in ENGINES
            if (launch := engine.launch)
        },
    }
