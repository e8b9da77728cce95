"""A search against a long direct measurement, on real servers: `python -m bench.real_search_study vllm|llama`.

Each run has a server of its own, and a folder under --output. A run that already has a result there is not repeated.
It exits with 1 if a search's stated interval and the direct measurement's do not overlap.
"""

import argparse
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import runs
from support.servers import SCRIPT, real_server, server_path

_BLOCKS = 10
_DIRECT_SEED = 1000
_SHARES_OF_THE_ANSWER = (0.85, 1.15)
# As a user would set it on a shared machine.
_TIMING_TOLERANCE = {"absolute": "25ms", "relative": 0.05}


class Case(NamedTuple):
    flags: list[str]
    env: dict[str, str]
    workload: dict
    search: dict
    limits_ms: dict[str, int]
    """Of each metric's p95. Each gets its own searches."""
    direct_minutes: float
    direct_rates: tuple[float, float] | None
    """None for a server that computes: its runs take turns, and the rates are either side of the search's answer."""


def _uniform(shortest, longest):
    return {"distribution": "Uniform", "min": shortest, "max": longest}


CASES = {
    "vllm": Case(
        flags=["--max-num-seqs", "16"],
        env={
            "SCRIPTED_STEP_MS": "45",
            "SCRIPTED_TOKEN_MS": "0.1",
            "SCRIPTED_SEQUENCE_MS": "1",
            "SCRIPTED_GRAPH_SIZE": "4",
            "SCRIPTED_CONTEXT_TOKEN_MS": "0.003",
            "SCRIPTED_PREFILL_MS": "10",
        },
        workload={"promptTokens": _uniform(100, 400), "outputTokens": _uniform(16, 48)},
        search={},
        limits_ms={"ttft": 1000, "e2e": 4200},
        direct_minutes=25,
        direct_rates=(3.8, 4.3),
    ),
    "llama": Case(
        flags=["-np", "4"],
        env={"OMP_NUM_THREADS": "1"},
        workload={"api": "Completions", "promptTokens": _uniform(4, 12), "outputTokens": _uniform(4, 12)},
        search={"tolerance": 0.1, "timeLimit": "15m"},
        limits_ms={"e2e": 1500},
        direct_minutes=3,
        direct_rates=None,
    ),
}


def _eight_bit_model(folder):
    """It is three times as fast on one core, which gives that many more samples."""
    installed, model = Path(server_path("model")).with_name("llama"), folder / "smol-q8.gguf"
    subprocess.run([SCRIPT, "install", "llama"], check=True)
    command = [installed / "bin/llama-quantize", installed / "smol.gguf", model, "Q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    return model


def _run(kind, folder, load, **spec):
    case, run = CASES[kind], runs.Run(0, "", folder / "out")
    if not (run.folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        load = {"warmup": None, "timingTolerance": _TIMING_TOLERANCE} | load
        flags = case.flags + (["-m", _eight_bit_model(folder)] if kind == "llama" else [])
        with real_server(kind, folder / "server.log", *flags, env=case.env) as url:
            manifest = runs.write_manifest(folder, url, stages=None, load=load, workload=case.workload, **spec)
            command = [*runs.LATBENCH, "run", manifest, "--output", run.folder, "--records"]
            with (folder / "run.log").open("w") as log:
                subprocess.run(command, stdout=log, stderr=log)
    return run


def _searches(kind, output, metric, seeds):
    objectives = [{"metric": metric, "percentile": 95, "max": f"{CASES[kind].limits_ms[metric]}ms"}]
    load = {"search": CASES[kind].search, "maxAttempts": None}
    return [
        _run(kind, output / f"search-{metric}-{seed}", load | {"seed": seed}, objectives=objectives).target["capacity"]
        for seed in range(seeds)
    ]


def _direct(kind, output, place, rate):
    stage = {"rate": rate, "duration": f"{round(60 * CASES[kind].direct_minutes)}s"}
    return _run(kind, output / f"direct-{place}", {"stages": [stage], "seed": _DIRECT_SEED + place})


def _log_p95(run, metric):
    """The logarithm of the p95, and its standard error by a jackknife over runs of neighbouring requests."""
    values_ms = np.array([float(row[f"{metric}_ms"]) for row in run.records if row["phase"] == "measured"])
    block = np.arange(len(values_ms)) * _BLOCKS // len(values_ms)
    without_one = [math.log(np.percentile(values_ms[block != left_out], 95)) for left_out in range(_BLOCKS)]
    return math.log(np.percentile(values_ms, 95)), float(np.std(without_one)) * math.sqrt(_BLOCKS - 1)


def _direct_capacity(directs, metric, limit_ms):
    """Where the line through the two stages meets the limit, on logarithmic axes, and twice its standard error."""
    low_rate, high_rate = (run.stage["load"]["rate"] for run in directs)
    (low, low_error), (high, high_error) = (_log_p95(run, metric) for run in directs)
    print(f"p95 {metric}: {math.exp(low):.0f} ms at {low_rate:g}/s, {math.exp(high):.0f} ms at {high_rate:g}/s")
    share = (math.log(limit_ms) - low) / (high - low)
    if not 0 <= share <= 1:
        print("The limit is not between these, so the capacity is extrapolated.")
    span = math.log(high_rate / low_rate)
    error = math.hypot((1 - share) * low_error, share * high_error) * span / abs(high - low)
    return low_rate * math.exp(share * span), 2 * error


def _measure(kind, output, seeds):
    case = CASES[kind]
    with ThreadPoolExecutor(len(case.limits_ms) + 2 if case.direct_rates else 1) as pool:
        searches = {metric: pool.submit(_searches, kind, output, metric, seeds) for metric in case.limits_ms}
        rates = case.direct_rates or [
            round(share * searches["e2e"].result()[0]["rate"], 2) for share in _SHARES_OF_THE_ANSWER
        ]
        directs = [pool.submit(_direct, kind, output, place, rate) for place, rate in enumerate(rates)]
        return {metric: found.result() for metric, found in searches.items()}, [each.result() for each in directs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=CASES)
    parser.add_argument("--output", type=Path, default=Path(".cache/real-search"))
    parser.add_argument("--seeds", type=int, default=1, help="searches for each objective")
    arguments = parser.parse_args()
    searches, directs = _measure(arguments.kind, arguments.output / arguments.kind, arguments.seeds)
    for run in directs:
        print(run.stage["name"], run.stage["requests"], *run.problems)
    misses = 0
    for metric, capacities in searches.items():
        direct_rate, direct_error = _direct_capacity(directs, metric, CASES[arguments.kind].limits_ms[metric])
        print(f"  direct: {direct_rate:.2f} requests/s, within {direct_error:.1%}")
        for capacity in capacities:
            error = capacity.get("rate", math.nan) / direct_rate - 1
            misses += not abs(error) <= capacity.get("tolerance", 0) + direct_error
            print(f"  search: {error:+.1%} in {capacity['loadSeconds'] / 60:.1f} minutes; {capacity['message']}")
    return misses


if __name__ == "__main__":
    raise SystemExit(1 if main() else 0)
