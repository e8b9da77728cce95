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
    from latbench.cli.follow import follow, leave, show_ending
    from latbench.cli.output import exit_code, prepare_folder, write_files
    from latbench.cluster.applying import carry_out, plan
    from latbench.manifest import read_manifest
    from latbench.spec.benchmark import KIND

    # Benchmarks go last, so that what they name is there when they start.
    manifests = sorted(read_manifest(file), key=lambda manifest: manifest.spec is not None)
    for manifest in manifests:
        if namespace and manifest.namespace not in (None, "", namespace):
            raise BadInput(f"{manifest.kind} {manifest.name} is for namespace {manifest.namespace}; leave out -n")
    if output:
        prepare_folder(output)
    code, running = 0, []
    with cluster(namespace, context, kubeconfig) as (api, namespace):
        homes = [checked_name(manifest.namespace or namespace, "a namespace") for manifest in manifests]
        changes = [plan(api, one, home, again, replace) for one, home in zip(manifests, homes, strict=True)]
        try:
            for manifest, change in zip(manifests, changes, strict=True):
                stored = carry_out(api, change)
                running += [stored] if manifest.spec and manifest.kind == KIND else []
                echo(f"{manifest.kind.lower()}/{stored['metadata']['name']} {change.outcome}", err=True)
            several = len(running) > 1
            while running:
                name = running[0]["metadata"]["name"]
                if several:
                    echo(f"\n== {name} ==")
                finished = follow(api, running[0])
                running.pop(0)
                verdict, result = show_ending(api, finished)
                code = max(code, exit_code(verdict))
                if output and result:
                    prepare_folder(folder := output / name if several else output)
                    write_files(result, folder, "json", "html")
                    echo(f"Wrote result.json and report.html to {folder}", err=True)
        except KeyboardInterrupt:
            raise leave(running, context, kubeconfig) from None
    raise Exit(code)
