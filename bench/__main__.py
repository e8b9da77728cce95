"""Measures the chosen parts, then rewrites the tables and the plot of the benchmark page from all stored runs."""

import argparse
import time
from datetime import UTC, datetime

from bench.machine import machine_name
from bench.page import write_page
from bench.parts import PARTS
from bench.run_store import TOOLS, RunStore, save_runs

UNFINISHED = 75


def _moment(text):
    return datetime.fromisoformat(text).astimezone()


def main():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument(
        "--tools", nargs="*", choices=TOOLS, default=list(TOOLS), help="default: all; none only rewrites"
    )
    parser.add_argument("--since", type=_moment, default=datetime.now(UTC), help="keep runs made after this ISO time")
    parser.add_argument(
        "--stop-after", type=float, default=float("inf"), help=f"start no run after so many seconds; exit {UNFINISHED}"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    run_store = RunStore(machine_name(), tuple(options.tools), options.since, time.monotonic() + options.stop_after)
    for name in options.parts or PARTS:
        PARTS[name](run_store)
    shown = write_page()
    if run_store.unfinished:
        return UNFINISHED
    if not options.parts and options.tools:
        save_runs(shown)  # drops runs at rates that the ladders no longer reach
    return 0


raise SystemExit(main())
