"""`latbench show`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option, echo

from latbench.cli.kube import Context, Kubeconfig, Namespace, cluster
from latbench.cli.source import Source, find, is_file


def show(
    source: Source,
    wait: Annotated[bool, Option("--wait", help="Follow a benchmark that has not finished.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a result as a table.

    Exits with the verdict's code, or with 3 if the benchmark has not finished.
    """
    from latbench.cli.display import show_result
    from latbench.cli.output import exit_code
    from latbench.regression.files import read_result

    if is_file(source):
        show_result(result := read_result(Path(source)))
        raise Exit(exit_code(result.verdict))

    from latbench.cli.follow import leave, see_through, status_words
    from latbench.cluster.status import status_of

    with cluster(namespace, context, kubeconfig) as (api, namespace):
        benchmark, schedule = find(api, namespace, source)
        name, status = benchmark["metadata"]["name"], status_of(benchmark)
        if schedule:
            echo(f"The latest run of {schedule} is {name}.", err=True)
        if not (status.finished_at or wait):
            echo(f"{status_words(status)[1]}\n{name} has not finished; --wait follows it.", err=True)
            raise Exit(3)
        try:
            raise Exit(see_through(api, benchmark))
        except KeyboardInterrupt:
            raise leave([benchmark], context, kubeconfig) from None
