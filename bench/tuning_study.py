"""Runs the tuner on seeded pools in virtual time, and compares its pick with the best of all candidates.

make tuning-study    (needs a C compiler; exits 1 if the tuner misses its targets)

The tuner sees what it sees in a cluster: each search's result, and whether the server started.
"""

import argparse
import hashlib
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.capacity_study import compile_scheduler, find_capacity
from bench.study_servers import cache_folder, engine
from bench.tuning_pools import SHAPES, best_capacity, draw_pool, true_capacity
from latbench.result.run import Fault, TargetResult
from latbench.spec.search import Search
from latbench.tuning.choice import next_trial
from latbench.tuning.conclusion import conclude
from latbench.tuning.trials import record_trial

RESTART_S = 90
MAX_LOSS, MIN_SHARE, MAX_MEAN_S, MIN_SPEED_UP = 0.03, 0.95, 3600, 5
GRID_SAMPLES = 2


class Score(NamedTuple):
    shape: str
    loss: float
    """How far the pick's true capacity is below the best one."""
    seconds: float
    grid_s: float
    range_holds: bool | None
    note: str


def search_candidate(case, search, attempt):
    if not case:
        return TargetResult(name="pool", error=Fault(reason="OutOfMemory", message="the KV cache has no room"))
    rng = np.random.default_rng([7, case.seed, *attempt])
    found = find_capacity(case, spec=search, rng=rng, stated_kv_tokens=round(case.server.kv_tokens))
    return TargetResult(name="pool", capacity=found)


def _seconds(target):
    return RESTART_S + (target.capacity.load_seconds if target.capacity else 0)


def tune(pool):
    trials = []
    while planned := next_trial(pool.server, Search(), trials):
        repeats = sum(trial.candidate == planned.candidate for trial in trials)
        target = search_candidate(pool.cases[planned.candidate], planned.search, (planned.candidate, repeats))
        trials.append(record_trial(pool.server, planned, target, _seconds(target)))
    return conclude(pool.server, Search(), trials)


def grid_seconds(pool, seed):
    """A start and a whole search for every candidate, estimated from a random sample of them."""
    sample = np.random.default_rng([8, seed]).choice(len(pool.cases), GRID_SAMPLES, replace=False)
    return len(pool.cases) * np.mean([_seconds(search_candidate(pool.cases[at], Search(), (at, 0))) for at in sample])


def kept(name, compute):
    """True capacities do not depend on the tuner, so they are kept on disk until the pools' code changes."""
    source = Path(__file__).with_name("tuning_pools.py").read_bytes()
    path = cache_folder() / f"tuning {hashlib.sha256(source).hexdigest()[:12]} {name}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def score(seed):
    compile_scheduler()
    pool = draw_pool(seed)
    tuning = tune(pool)

    def truth(index):
        return kept(f"{seed} {index}", lambda: true_capacity(pool.cases[index], tuning.candidates[index].rate))

    picked = 0 if tuning.winner is None else truth(tuning.winner)
    best = max(picked, kept(f"{seed} best", lambda: best_capacity(pool, picked or 1)))
    gain = tuning.gain
    range_holds = gain and gain.low <= truth(gain.candidate) / truth(0) - 1 <= gain.high
    steps = " ".join(
        f"{trial.kind[0]}{trial.candidate}={trial.rate or 0:.3g}±{trial.tolerance or 0:.0%}/{trial.seconds / 60:.0f}m"
        for trial in tuning.trials
    )
    note = f"{seed} {pool.cases[0].goal.name}: best {best:.3g}/s; {tuning.message}\n    {steps}"
    seconds = sum(trial.seconds for trial in tuning.trials)
    return Score(pool.shape, 1 - picked / best, seconds, grid_seconds(pool, seed), range_holds, note)


def summary(scores):
    """The share of picks within 3% of the best, the mean time, and how many times longer the grid takes."""
    mean_s = np.mean([each.seconds for each in scores])
    within = np.mean([each.loss <= MAX_LOSS for each in scores])
    return within, mean_s, np.mean([each.grid_s for each in scores]) / mean_s


def show(name, scores):
    within, mean_s, speed_up = summary(scores)
    ranges = [each.range_holds for each in scores if each.range_holds is not None]
    worst, median_s = max(each.loss for each in scores), np.median([each.seconds for each in scores])
    minutes = f"{mean_s / 60:.0f} | {median_s / 60:.0f} | {speed_up:.1f}"
    print(f"| {name} | {len(scores)} | {within:.0%} | {worst:.1%} | {sum(ranges)} of {len(ranges)} | {minutes} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=60_000, help="The tuner was developed on lower seeds.")
    parser.add_argument("--pools", type=int, default=24)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    scores = []
    engine()  # Compiles it before the processes start.
    with ProcessPoolExecutor(options.processes) as processes:
        for each in processes.map(score, range(options.first_seed, options.first_seed + options.pools)):
            scores.append(each)
            minutes = f"{each.seconds / 60:.0f} min against {each.grid_s / 60:.0f}"
            print(f"{each.loss:.1%} lost, {minutes}, range holds: {each.range_holds}, {each.note}", flush=True)
    print("\n| Pools | Count | Within 3% | Worst loss | Gain's range holds | Mean minutes | Median | Grid / tuner |")
    print("|---|---|---|---|---|---|---|---|")
    for shape in SHAPES:
        if own := [each for each in scores if each.shape == shape]:
            show(shape, own)
    show("All", scores)
    within, mean_s, speed_up = summary(scores)
    return int(within < MIN_SHARE or mean_s > MAX_MEAN_S or speed_up < MIN_SPEED_UP)


if __name__ == "__main__":
    raise SystemExit(main())
