"""`latbench run`: a manifest, measured from this machine."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from latbench.errors import BadInput

ManifestFile = Annotated[Path, Argument(metavar="FILE", help="A LatencyBenchmark manifest, or - for standard input.")]


def run(
    file: ManifestFile,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The folder for the result. An earlier one moves to its previous/. Default: a new folder in results/.",
        ),
    ] = None,
    records: Annotated[bool, Option("--records", help="Also write records.csv, with a row for each request.")] = False,
) -> None:
    """Run a benchmark from this machine, one target after another. Ctrl-C keeps the finished stages."""
    # The engine patches the process, which must happen before anything imports ssl.
    from latbench.runner.local import run_here

    # isort: split
    from latbench.cli.local_run import LocalRun
    from latbench.cli.output import OutputFolder, new_dated_folder, run_files_in
    from latbench.manifest.reader import read_manifest

    runs = [
        LocalRun(manifest.name, manifest.spec, file.parent, records)
        for manifest in read_manifest(file)
        if manifest.spec
    ]
    names = [one.name for one in runs]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise BadInput(f"two benchmarks are named {min(repeated)}, and each needs a folder of its own; rename one")
    output = output or new_dated_folder(Path("results"), time.time())
    paths = [output / name for name in names] if len(runs) > 1 else [output]
    for one in runs:
        one.refuse_input_among(path for folder in paths for path in run_files_in(folder))
    code = 0
    with ExitStack() as stack:
        folders = [stack.enter_context(OutputFolder(path)) for path in paths]
        for one, folder in zip(runs, folders, strict=True):
            code = max(code, one.measure(run_here, folder))
            if one.cancelled and one is not runs[-1]:
                raise Exit(3)
    raise Exit(code)
