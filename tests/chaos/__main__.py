"""`make chaos`."""

import argparse
import sys
from collections import Counter

from chaos.campaign import run, shard
from chaos.world import World

parser = argparse.ArgumentParser(prog="make chaos ARGS=...")
parser.add_argument("--seed", type=int, default=0, help="fixes each trial's fault, target and moment")
parser.add_argument("--trials", type=int, default=100)
parser.add_argument("--only", nargs="+", default=[], help="run just the trials with these numbers or faults")
parser.add_argument("--lanes", type=int, default=5, help="trials at once")
parser.add_argument("--outage", type=int, default=120, help="seconds that the API server or Prometheus is away")
options = parser.parse_args()

faults = {
    number: fault
    for number, fault in enumerate(shard(options.seed, options.trials))
    if not options.only or {str(number), fault.__name__} & set(options.only)
}
outcomes = run(World(options.seed, options.outage), faults, options.lanes)
for fault in sorted({outcome.fault for outcome in outcomes}):
    endings = Counter(outcome.ending for outcome in outcomes if outcome.fault == fault)
    print(f"{fault}: {', '.join(f'{count} {ending}' for ending, count in endings.most_common())}")
print(f"{(failures := sum(bool(outcome.broken) for outcome in outcomes))} of {len(outcomes)} trials broke a promise")
sys.exit(bool(failures or not outcomes))
