"""Rewrites the generated parts of docs/benchmark.md."""

from collections import Counter

from bench.ledger import RecordStore, read_runs
from bench.parts import PARTS, conditions
from bench.plot import plot
from support.benchmark_page import PAGE, fill


def _table(part, record_stores):
    """Each machine's rows under its name, which a table of the main machine alone does without."""
    tables = {ledger.machine: part(ledger) for ledger in record_stores}
    main, *others = tables.values()
    if not any(rows for _, *rows in others):
        return main
    named = [["" if n else machine, *row] for machine, (_, *rows) in tables.items() for n, row in enumerate(rows)]
    return [["Machine", *main[0]], *named]


def write_page():
    """Returns the runs that the page shows. The main machine is the one with the most runs."""
    record_stores = [
        RecordStore(machine) for machine, _ in Counter(run["machine"] for run in read_runs().values()).most_common()
    ]
    for name, part in (PARTS | {"conditions": conditions}).items():
        fill(name, _table(part, record_stores))
    PAGE.with_suffix(".svg").write_text(plot(record_stores[0]))
    return {key: run for ledger in record_stores for key, run in ledger.used.items()}
