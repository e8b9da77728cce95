"""Every run's figures, kept in results.json, and the rule for which runs are measured again."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from bench.machine import cores_needed, has_room
from bench.own import LATBENCH
from bench.peers import PEERS
from bench.trial import Load, run_trial

FILE = Path(__file__).with_name("results.json")
TOOLS = {"latbench": LATBENCH, **PEERS}


def read_runs():
    return {_key(run): run for run in (json.loads(FILE.read_text()) if FILE.exists() else [])}


def save_runs(runs):
    FILE.write_text("[\n" + ",\n".join(json.dumps(runs[key]) for key in sorted(runs)) + "\n]\n")


def _key(run):
    return json.dumps([run["machine"], run["tool"], run["load"], run["seed"]], sort_keys=True)


@dataclass
class RunStore:
    """One machine's runs. Those of the given tools from before `since` are measured again. With no tools, it reads."""

    machine: str
    tools: tuple = ()
    since: datetime | None = None
    stop_at_s: float = float("inf")  # on the monotonic clock
    unfinished: bool = False
    stored: dict = field(default_factory=read_runs)
    used: dict = field(default_factory=dict)

    def runs(self, tool, load, repeats=1):
        if tool in self.tools and not has_room(load.workers):
            print(f"Skipped: {load.workers} workers need {cores_needed(load.workers)} cores.", file=sys.stderr)
            return []
        found = (self._run(tool, load, seed) for seed in range(1, repeats + 1))
        return [run for run in found if run]

    def _run(self, tool, load, seed):
        changed = {name: value for name, value in asdict(load).items() if value != getattr(Load(), name)}
        identity = {"machine": self.machine, "tool": tool, "load": changed, "seed": seed}
        key = _key(identity)
        run = self.stored.get(key)
        if tool in self.tools and (not run or datetime.fromisoformat(run["at"]) < self.since):
            if time.monotonic() < self.stop_at_s:
                run = identity | {"at": datetime.now(UTC).isoformat()} | run_trial(TOOLS[tool], load, seed)
                run = self.stored[key] = json.loads(json.dumps(run), parse_float=lambda text: round(float(text), 4))
                print(json.dumps(run), flush=True)
                save_runs(self.stored)
            else:
                self.unfinished = True
        if run:
            self.used[key] = run
        return run
