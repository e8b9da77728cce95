"""How far default settings are from a long run of the simulator: `python -m bench.steady_study [SEEDS]`.

That runs the whole grid in virtual time. `python -m bench.steady_study real` runs a few slow servers side by side,
through `latbench run` and `latbench simulate`. Either exits with 1 if a figure is further off than 3%, or than the
error that its stage states.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from latbench.result.stage import StageResult
from support import runs
from support.simulator import simulator
from support.steady_grid import Case, errors, grid, is_within_stated_error, true_figures
from support.virtual_stage_group import VirtualStageGroup

REAL_CASES = [
    Case(0.4, 4, 0.3, "Closed"),
    Case(5, 16, 0.3, "Poisson"),
    Case(25, 16, 0.6, "Constant"),
    Case(25, 16, 0.6, "Closed"),
    Case(60, 16, 0, "Poisson"),
    Case(60, 16, 0.3, "Constant"),
]


@cache
def _truth_at_one_second(in_flight, batch_share, arrivals):
    # Near its limit a server swings so slowly that 40,000 requests leave the truth itself 1% off.
    is_random = arrivals == "Poisson" and batch_share
    return true_figures(Case(1, in_flight, batch_share, arrivals), 300_000 if is_random else 60 * in_flight)


def _truth(case):
    """Every time in the scheduler is proportional to the reply's."""
    rate, tpot_ms = _truth_at_one_second(case.in_flight, case.batch_share, case.arrivals)
    return rate / case.reply_s, tpot_ms * case.reply_s


def _in_virtual_time(case):
    return VirtualStageGroup(case.spec, case.hardware).run()


def _in_real_time(case):
    hardware, spec = case.hardware, case.spec
    speeds = "--step-ms", hardware.step_ms, "--sequence-ms", hardware.sequence_ms, "--prefill-token-ms", 0
    with tempfile.TemporaryDirectory() as folder, simulator(*speeds) as url:
        load = spec["load"] | {"warmup": "10s", "maxAttempts": 1}
        manifest = runs.write_manifest(folder, url, stages=None, load=load, workload=spec["workload"])
        runs.start(manifest).communicate()
        return StageResult.model_validate(runs.Run(0, "", Path(folder, "out")).stage)


def _report(cases, stages):
    """Prints each case, and returns how many are further off than their stage allows for."""
    unmarked, marked, invalid, wrong = [], [], 0, 0
    print("reply s, in flight, batch share, arrivals, seed: errors of requests/s, tokens/s, median TPOT")
    for case, stage in zip(cases, stages, strict=True):
        found = errors(stage, _truth(case))
        remarks = [problem.kind for problem in stage.problems]
        if not stage.valid:
            invalid += 1
        elif stage.sampling_error:
            marked.append(found)
            remarks.append(f"by up to {stage.sampling_error:.1%}")
        else:
            unmarked.append(found)
        if stage.valid and not is_within_stated_error(stage, _truth(case)):
            wrong += 1
            remarks.append("WRONG")
        times = f"warm-up {stage.window.warmup_seconds:.0f} s, window {stage.window.seconds:.0f} s"
        print(*case, *(f"{error:+.1%}" for error in found), times, *remarks, flush=True)
    for title, rows in (("with no note", unmarked), ("marked Imprecise", marked)):
        worst = [f"{max(map(abs, column)):.1%}" for column in zip(*rows, strict=True)]
        print(f"{len(rows)} cases {title}. Their worst errors:", *worst)
    print(f"{invalid} cases were invalid. {wrong} were further off than 3%, or than the error that they state.")
    return wrong


def main(arguments):
    if arguments == ["real"]:
        with ThreadPoolExecutor(len(REAL_CASES)) as pool:
            return _report(REAL_CASES, pool.map(_in_real_time, REAL_CASES))
    cases = grid(seeds=int(arguments[0]) if arguments else 1)
    return _report(cases, map(_in_virtual_time, cases))


if __name__ == "__main__":
    raise SystemExit(1 if main(sys.argv[1:]) else 0)
