"""Every run's figures, kept in results.json, and the rule for which runs are measured again."""

import json
import os
import platform
import time
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from bench.own import LATBENCH
from bench.peers import PEERS
from bench.trial import Load, run_trial

FILE = Path(__file__).with_name("results.json")
TOOLS = {"latbench": LATBENCH, **PEERS}


def _read_runs():
    return {_key(run): run for run in (json.loads(FILE.read_text()) if FILE.exists() else [])}


def _key(run):
    return json.dumps([run["tool"], run["load"], run["seed"]], sort_keys=True)


def _machine():
    model = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    return f"{os.cpu_count()} cores of {model.partition(': ')[2] or platform.machine()}"


@dataclass
class Ledger:
    """Runs of the given tools that are older than `since` are measured again. With no tools, it only reads."""

    tools: tuple = ()
    since: datetime | None = None
    stop_at_s: float = float("inf")  # on the monotonic clock
    unfinished: bool = False
    stored: dict = field(default_factory=_read_runs)
    used: dict = field(default_factory=dict)

    def runs(self, tool, load, repeats=1):
        found = (self._run(tool, load, seed) for seed in range(1, repeats + 1))
        return [run for run in found if run]

    def _run(self, tool, load, seed):
        changed = {name: value for name, value in asdict(load).items() if value != getattr(Load(), name)}
        identity = {"tool": tool, "load": changed, "seed": seed}
        key = _key(identity)
        run = self.stored.get(key)
        if tool in self.tools and (not run or datetime.fromisoformat(run["at"]) < self.since):
            if time.monotonic() < self.stop_at_s:
                figures = run_trial(TOOLS[tool], load, seed)
                run = identity | {"at": datetime.now(UTC).isoformat(), "machine": _machine()} | figures
                run = self.stored[key] = json.loads(json.dumps(run), parse_float=lambda text: round(float(text), 4))
                print(json.dumps(run), flush=True)
                self.save(self.stored)
            else:
                self.unfinished = True
        if run:
            self.used[key] = run
        return run

    @staticmethod
    def save(runs):
        FILE.write_text("[\n" + ",\n".join(json.dumps(runs[key]) for key in sorted(runs)) + "\n]\n")
