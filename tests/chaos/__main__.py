"""`make chaos`."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from chaos.campaign import run
from chaos.deck import deal
from chaos.world import World

parser = argparse.ArgumentParser(prog="make chaos ARGS=...")
parser.add_argument("--seed", type=int, default=0, help="fixes each trial's kind of run, fault, target and moment")
parser.add_argument("--trials", type=int, default=200)
parser.add_argument("--only", nargs="+", default=[], help="run just these numbers, kinds of run or faults")
parser.add_argument("--lanes", type=int, default=8, help="trials at once, besides one that loses a node")
parser.add_argument("--outage", type=int, default=60, help="seconds that the API server or Prometheus is away")
parser.add_argument("--out", type=Path, default=Path(".cache/chaos.jsonl"), help="gets a line as each trial ends")
options = parser.parse_args()


def write(outcome):
    with options.out.open("a") as file:
        file.write(json.dumps({"seed": options.seed, **outcome._asdict()}) + "\n")


trials = {
    number: (scenario, fault)
    for number, (scenario, fault) in enumerate(deal(options.seed, options.trials))
    if not options.only or {str(number), scenario.__name__, fault.__name__} & set(options.only)
}
world = World(options.seed, options.outage)
world.set_spare_node_aside()
# After an outage of the API server, nodes can be unready for far longer than the test cluster's 20 s.
world.set_values({"loadPods": {"schedulingTimeout": "3m"}})
world.listen_for_notices()
world.watch_benchmarks()
outcomes = run(world, trials, options.lanes, write)
for field in ("scenario", "fault"):
    for name in sorted({getattr(outcome, field) for outcome in outcomes}):
        endings = Counter(outcome.ending for outcome in outcomes if getattr(outcome, field) == name)
        print(f"{name}: {', '.join(f'{count} {ending}' for ending, count in endings.most_common())}")
print(f"{(failures := sum(bool(outcome.broken) for outcome in outcomes))} of {len(outcomes)} trials broke a promise")
sys.exit(bool(failures or not outcomes))
