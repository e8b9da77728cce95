"""Runs trials side by side."""

import json
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from chaos.faults import node_lost
from chaos.promises import broken_promises
from latbench.spec.benchmark import KIND


class Outcome(NamedTuple):
    number: int
    scenario: str
    fault: str
    setting: str
    ending: str
    broken: list[str]
    seconds: int


def _keep_evidence(trial):
    evidence = {
        "hit": trial.hit,
        "deleted": trial.deleted,
        "requests": {run: trial.sent(run) for run in trial.runs},
        **{kind: trial.ns.find(kind) for kind in (KIND, "Pod", "Event")},
    }
    with suppress(Exception):  # It may have none.
        evidence["result"] = trial.ns.result(trial.name).stored()
    with tempfile.NamedTemporaryFile("w", prefix=f"chaos-{trial.number}-", suffix=".json", delete=False) as file:
        json.dump(evidence, file, indent=1)
    return f"see {file.name}"


def _try(world, number, scenario, fault, on_outcome):
    trial, began = scenario(world, number, fault), time.monotonic()
    try:
        fault(trial)
        ending, broken = broken_promises(trial)
    except Exception:
        ending, broken = "Unfinished", [traceback.format_exc(limit=-3)]
    setting = f"{trial.kind} x{trial.replicas}, {trial.how or '-'}, at {trial.milestone} + {trial.delay_s:.1f} s"
    setting += ", too late" if trial.missed else ""
    seconds = round(time.monotonic() - began)
    outcome = Outcome(number, scenario.__name__, fault.__name__, setting, ending, broken, seconds)
    lines = [
        f"{number:3} {outcome.scenario}, {outcome.fault} ({setting}): {ending} after {seconds} s",
        *broken,
        *([_keep_evidence(trial)] if broken else []),
    ]
    print("\n    BROKEN: ".join(lines), flush=True)
    on_outcome(outcome)
    trial.discard()
    return outcome


def run(world, trials, lanes, on_outcome=str):
    """`trials` gives each one's kind of run and fault by its number. Those that need the spare node take turns."""
    with ThreadPoolExecutor(lanes) as pool, ThreadPoolExecutor(1) as spare:
        tries = [
            (spare if fault is node_lost else pool).submit(_try, world, number, scenario, fault, on_outcome)
            for number, (scenario, fault) in trials.items()
        ]
        return [each.result() for each in tries]
