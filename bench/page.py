"""Rewrites the generated parts of docs/benchmark.md."""

from bench.ledger import Ledger
from bench.parts import PARTS, conditions
from bench.plot import plot
from support.benchmark_page import PAGE, fill


def write_page():
    """Returns the runs that the page shows."""
    ledger = Ledger()
    for name, part in (PARTS | {"conditions": conditions}).items():
        fill(name, part(ledger))
    PAGE.with_suffix(".svg").write_text(plot(ledger))
    return ledger.used
