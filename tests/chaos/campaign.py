"""Runs trials side by side."""

import json
import random
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from chaos.faults import FAULTS
from chaos.promises import broken_promises
from chaos.trial import NAME, Trial
from latbench.spec.benchmark import KIND


class Outcome(NamedTuple):
    fault: str
    ending: str
    broken: list[str]


def shard(seed, trials):
    """Each hundred trials hold every fault, in a seeded order."""
    draw, deck = random.Random(seed), [fault for fault, count in FAULTS.items() for _ in range(count)]
    return [fault for _ in range(0, trials, len(deck)) for fault in draw.sample(deck, len(deck))][:trials]


def _keep_evidence(trial):
    evidence = {
        "benchmark": trial.ns.get(KIND, NAME),
        "hit": trial.hit,
        "deleted": trial.deleted,
        "requests": {run: trial.world.witness.requests(run) for run in trial.runs},
        **{kind: trial.ns.find(kind) for kind in ("Pod", "Event")},
    }
    with tempfile.NamedTemporaryFile("w", prefix=f"chaos-{trial.number}-", suffix=".json", delete=False) as file:
        json.dump(evidence, file, indent=1)
    return f"see {file.name}"


def _try(world, number, fault):
    trial = Trial(world, number, fault)
    try:
        fault(trial)
        ending, broken = broken_promises(trial)
    except Exception:
        ending, broken = "Unfinished", [traceback.format_exc(limit=-2)]
    setting = f"{trial.kind} x{trial.replicas}, {trial.how or '-'}, at {trial.milestone} + {trial.delay_s:.1f} s"
    lines = [
        f"{number:3} {fault.__name__} ({setting}): {ending}",
        *broken,
        *([_keep_evidence(trial)] if broken else []),
    ]
    print("\n    BROKEN: ".join(lines), flush=True)
    trial.discard()
    return Outcome(fault.__name__, ending, broken)


def run(world, faults, lanes):
    """`faults` gives each trial's by its number."""
    with ThreadPoolExecutor(lanes) as pool:
        return list(pool.map(lambda pair: _try(world, *pair), faults.items()))
