"""The commands that act on a cluster: `latbench apply` and `latbench doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option, echo

from latbench.cli.cluster import Cluster, checked_name, with_cluster_options
from latbench.cli.local_commands import ManifestFile


@with_cluster_options
def apply(
    cluster: Cluster,
    file: ManifestFile,
    again: Annotated[
        bool, Option("--again", help="Run a finished benchmark again. The new result replaces the old one.")
    ] = False,
    replace: Annotated[
        bool,
        Option("--replace", help="If a benchmark of this name has another spec, delete it and its result first."),
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder to write result.json and report.html to.")
    ] = None,
) -> None:
    """Run a benchmark in the cluster, and follow it.

    Every document in the file is applied. The exit code is the verdict's. Ctrl-C leaves the benchmark running.
    """
    from latbench.cli.follow import INTERRUPTED, follow_and_show, show_how_to_resume
    from latbench.cli.output import prepare_folder
    from latbench.kube.apply import apply_change, plan
    from latbench.manifest.reader import read_manifest

    # Benchmarks go last, so that the objects they name exist when they start.
    manifests = sorted(read_manifest(file), key=lambda manifest: manifest.spec is not None)
    cluster.check_namespaces(manifests)
    if output:
        prepare_folder(output)
    benchmarks = []
    codes = []
    with cluster.connect() as (api, namespace):
        changes = [
            plan(api, manifest, checked_name(manifest.namespace or namespace, "a namespace"), again, replace)
            for manifest in manifests
        ]
        try:
            for change in changes:
                stored = apply_change(api, change)
                if change.is_benchmark:
                    benchmarks.append(stored)
                echo(f"{stored['kind'].lower()}/{stored['metadata']['name']} {change.outcome}", err=True)
            for benchmark in benchmarks:
                name = benchmark["metadata"]["name"]
                folder = output
                if len(benchmarks) > 1:
                    echo(f"\n== {name} ==")
                    folder = output / name if output else None
                codes.append(follow_and_show(api, benchmark, folder))
        except KeyboardInterrupt:
            for unfinished in benchmarks[len(codes) :]:
                show_how_to_resume(unfinished, cluster)
            raise Exit(INTERRUPTED) from None
    raise Exit(max(codes, default=0))


@with_cluster_options
def doctor(
    cluster: Cluster,
    file: Annotated[
        Path | None,
        Option("--file", "-f", help="Also check that this manifest, or this values file of latbench-compare, can run."),
    ] = None,
    chart: Annotated[str, Option(help="The chart that a values file is for.")] = "charts/latbench-compare",
) -> None:
    """Check an installation, and say how to fix it.

    This changes nothing in the cluster. The exit code is 1 if a check fails. Warnings leave it at 0.
    """
    from latbench.cli.display import show_finding
    from latbench.kube.doctor import examine

    failed = False
    with cluster.connect() as (api, namespace):
        if file:
            from latbench.cli.file_checks import read_file_to_check, show_file_checks

            manifests = read_file_to_check(file, chart, cluster, namespace)
        for topic, finding in examine(api, namespace):
            show_finding(topic, *finding)
            if finding.state == "fail":
                failed = True
        if file and not show_file_checks(api, manifests, namespace):
            failed = True
    raise Exit(1 if failed else 0)
