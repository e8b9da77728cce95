"""`latbench apply`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option, echo

from latbench.cli.kube import Context, Kubeconfig, Namespace, checked_name, cluster
from latbench.cli.run import ManifestFile
from latbench.errors import BadInput


def apply(
    file: ManifestFile,
    again: Annotated[bool, Option("--again", help="Run a finished benchmark again. Its old result goes.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Delete a benchmark of the same name that has another spec, and its result.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder to write result.json and report.html to.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Run a benchmark in the cluster, and follow it.

    Applies every document of the file, and exits with the verdict's code. Ctrl-C leaves the benchmark running.
    """
    from latbench.cli.follow import leave, see_through
    from latbench.cli.output import prepare_folder
    from latbench.kube.apply import apply_manifests, plan
    from latbench.manifest.reader import read_manifest

    # Benchmarks go last, so that what they name is there when they start.
    manifests = sorted(read_manifest(file), key=lambda manifest: manifest.spec is not None)
    for manifest in manifests:
        if namespace and manifest.namespace not in (None, "", namespace):
            raise BadInput(f"{manifest.kind} {manifest.name} is for namespace {manifest.namespace}; leave out -n")
    if output:
        prepare_folder(output)
    benchmarks, codes = [], []
    with cluster(namespace, context, kubeconfig) as (api, namespace):
        changes = [
            plan(api, manifest, checked_name(manifest.namespace or namespace, "a namespace"), again, replace)
            for manifest in manifests
        ]
        try:
            for change in changes:
                stored = apply_manifests(api, change)
                benchmarks += [stored] if change.is_benchmark else []
                echo(f"{stored['kind'].lower()}/{stored['metadata']['name']} {change.outcome}", err=True)
            for benchmark in benchmarks:
                folder = output
                if len(benchmarks) > 1:
                    echo(f"\n== {(name := benchmark['metadata']['name'])} ==")
                    folder = output and output / name
                codes.append(see_through(api, benchmark, folder))
        except KeyboardInterrupt:
            raise leave(benchmarks[len(codes) :], context, kubeconfig) from None
    raise Exit(max(codes, default=0))
