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
    baselines: Annotated[
        list[Path] | None,
        Option(
            "--baseline",
            help="An earlier result or an exported history, which this run must not be slower than. Can be repeated.",
        ),
    ] = None,
    history: Annotated[
        Path | None,
        Option(
            help="A history file. The run is compared with its runs, and then added to it. The first run creates it."
        ),
    ] = None,
) -> None:
    """Run a benchmark from this machine.

    The targets are measured one after another. Ctrl-C stops the run and keeps the finished stages.

    With --baseline or --history, a stage that regressed is measured again, and fails the run only if it repeats.
    """
    # Locust patches the process when the runner is imported. That must happen before anything imports ssl.
    from latbench.runner.local import run_locally

    # isort: split
    from latbench.cli.local_gate import LocalGate
    from latbench.cli.local_run import LocalRun
    from latbench.cli.output import OutputFolder, new_dated_folder, run_files_in
    from latbench.manifest.reader import read_manifest

    specs = [(manifest.name, manifest.spec) for manifest in read_manifest(file) if manifest.spec]
    if (baselines or history) and len(specs) != 1:
        raise BadInput(f"--baseline and --history are for one benchmark, and {file} has {len(specs)}")
    gate = LocalGate(specs[0][1], baselines or [], history) if baselines or history else None
    runs = [LocalRun(name, spec, file.parent, records, gate) for name, spec in specs]
    names = [local_run.name for local_run in runs]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise BadInput(f"two benchmarks are named {min(repeated)}, and each needs a folder of its own; rename one")
    output = output or new_dated_folder(Path("results"), time.time())
    paths = [output / name for name in names] if len(runs) > 1 else [output]
    earlier_files = [file for path in paths for file in run_files_in(path)]
    if history and history.resolve() in map(Path.resolve, earlier_files):
        raise BadInput(f"--history: the run writes a file named {history}; choose another name")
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
    from latbench.spec.schedule import SCHEDULE_KIND

    for manifest in read_manifest(file):
        if manifest.spec:
            is_scheduled = manifest.kind == SCHEDULE_KIND
            print(*outline(manifest.name, manifest.spec, file.parent, is_scheduled), sep="\n")
