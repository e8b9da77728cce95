"""Rewrites the generated parts of docs/contributing/benchmark.md."""

from collections import Counter

from bench.parts import PARTS, conditions
from bench.plot import plot
from bench.run_store import RunStore, read_runs
from support.benchmark_page import PAGE, fill


def _table(part, run_stores):
    """Each machine's rows under its name, which a table of the main machine alone does without."""
    tables = {run_store.machine: part(run_store) for run_store in run_stores}
    main, *others = tables.values()
    if not any(rows for _, *rows in others):
        return main
    named = [["" if n else machine, *row] for machine, (_, *rows) in tables.items() for n, row in enumerate(rows)]
    return [["Machine", *main[0]], *named]


def write_page():
    """Returns the runs that the page shows. The main machine is the one with the most runs."""
    run_stores = [
        RunStore(machine) for machine, _ in Counter(run["machine"] for run in read_runs().values()).most_common()
    ]
    for name, part in (PARTS | {"conditions": conditions}).items():
        fill(name, _table(part, run_stores))
    PAGE.with_suffix(".svg").write_text(plot(run_stores[0]))
    return {key: run for run_store in run_stores for key, run in run_store.used.items()}
