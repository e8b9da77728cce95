"""The commands that take a manifest and need no cluster: `latbench run` and `latbench validate`."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from latbench.errors import BadInput

ManifestFile = Annotated[
    Path, Argument(metavar="FILE", help="A YAML file with a LatencyBenchmark, or - for standard input.")
]


def run(
    file: ManifestFile,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The folder for the result. An earlier result there moves to its subfolder previous/."
            " Default: a new folder in results/.",
        ),
    ] = None,
    records: Annotated[bool, Option("--records", help="Also write records.csv, with a row for each request.")] = False,
) -> None:
    """Run a benchmark from this machine.

    The targets are measured one after another. Ctrl-C stops the run and keeps the finished stages.
    """
    # Locust patches the process when the runner is imported. That must happen before anything imports ssl.
    from latbench.runner.local import run_locally

    # isort: split
    from latbench.cli.local_run import LocalRun
    from latbench.cli.output import OutputFolder, new_dated_folder, run_files_in
    from latbench.manifest.reader import read_manifest

    runs = [
        LocalRun(manifest.name, manifest.spec, file.parent, records)
        for manifest in read_manifest(file)
        if manifest.spec
    ]
    names = [local_run.name for local_run in runs]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise BadInput(f"two benchmarks are named {min(repeated)}, and each needs a folder of its own; rename one")
    output = output or new_dated_folder(Path("results"), time.time())
    paths = [output / name for name in names] if len(runs) > 1 else [output]
    earlier_files = [file for path in paths for file in run_files_in(path)]
    for local_run in runs:
        local_run.refuse_input_among(earlier_files)
    code = 0
    with ExitStack() as stack:
        folders = [stack.enter_context(OutputFolder(path)) for path in paths]
        for local_run, folder in zip(runs, folders, strict=True):
            code = max(code, local_run.measure(run_locally, folder))
            if local_run.cancelled and local_run is not runs[-1]:
                raise Exit(3)
    raise Exit(code)


def validate(file: ManifestFile) -> None:
    """Check a manifest and print its plan.

    The manifest's dataset or trace is checked too. No request is sent to any target.
    """
    from latbench.cli.outline import outline
    from latbench.manifest.reader import read_manifest

    for manifest in read_manifest(file):
        if manifest.spec:
            print(*outline(manifest.name, manifest.spec, file.parent), sep="\n")
