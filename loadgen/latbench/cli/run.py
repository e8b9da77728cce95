"""`latbench run`: a manifest, measured from this machine."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

ManifestFile = Annotated[Path, Argument(metavar="FILE", help="A LatencyBenchmark manifest, or - for standard input.")]


def run(
    file: ManifestFile,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The folder for the result. Default: a new one under results/.")
    ] = None,
    records: Annotated[bool, Option("--records", help="Also write records.csv, with a row for each request.")] = False,
) -> None:
    """Run a benchmark from this machine, one target after another. Ctrl-C keeps the finished stages."""
    # The engine patches the process, which must happen before anything imports ssl.
    from latbench.engine.local import run_here

    # isort: split
    from latbench.cli.local_run import LocalRun
    from latbench.cli.output import exit_code
    from latbench.manifest import read_manifest

    benchmarks = [(manifest.name, manifest.spec) for manifest in read_manifest(file) if manifest.spec]
    output = output or Path("results", time.strftime("%Y%m%d-%H%M%S"))
    runs = [
        LocalRun(name, spec, file.parent, output / name if len(benchmarks) > 1 else output, records)
        for name, spec in benchmarks
    ]
    code = 0
    for one in runs:
        verdict = one.measure(run_here).verdict
        code = max(code, exit_code(verdict))
        if verdict.phase == "Cancelled":
            break
    raise Exit(code)
