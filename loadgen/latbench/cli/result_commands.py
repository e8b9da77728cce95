"""The commands that read a result: `latbench show`, `latbench report` and `latbench compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option, echo

from latbench.cli.cluster import Cluster, with_cluster_options
from latbench.cli.source import Source, find_resource, is_file, last_finished_run
from latbench.errors import BadInput, CannotMeasure
from latbench.reasons import FaultReason

if TYPE_CHECKING:
    from latbench.regression.history import History
    from latbench.result.run import Result

FormatName = Literal["html", "markdown", "junit", "csv", "json"]
_FORMAT_BY_SUFFIX: dict[str, FormatName] = {".md": "markdown", ".xml": "junit", ".csv": "csv", ".json": "json"}


@with_cluster_options
def show(
    cluster: Cluster,
    source: Source,
    wait: Annotated[bool, Option("--wait", help="Follow a benchmark that has not finished.")] = False,
) -> None:
    """Print a result as a table.

    For a schedule, this shows the run that is in progress or has been requested. If there is none, it shows the last.

    The exit code is the verdict's, or 3 if the run has not finished.
    """
    from latbench.cli.display import show_result
    from latbench.cli.output import exit_code
    from latbench.regression.files import read_result

    if is_file(source):
        result = read_result(Path(source))
        show_result(result)
        raise Exit(exit_code(result.verdict))

    from latbench.cli.follow import INTERRUPTED, current_run, describe_status, follow_and_show, show_how_to_resume
    from latbench.kube.status import status_of
    from latbench.spec.schedule import SCHEDULE_KIND

    with cluster.connect() as (api, namespace):
        resource = find_resource(api, namespace, source)
        benchmark = current_run(api, resource, wait) if resource["kind"] == SCHEDULE_KIND else resource
        status = status_of(benchmark)
        if not (status.finished_at or wait):
            echo(describe_status(status).text, err=True)
            echo(f"{benchmark['metadata']['name']} has not finished; --wait follows it.", err=True)
            raise Exit(3)
        try:
            raise Exit(follow_and_show(api, benchmark))
        except KeyboardInterrupt:
            show_how_to_resume(benchmark, cluster)
            raise Exit(INTERRUPTED) from None


@with_cluster_options
def report(
    cluster: Cluster,
    source: Source,
    format_name: Annotated[
        FormatName | None, Option("--format", help="Default: the format of the output file's suffix, or else html.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="The file to write. Default: report.html for html, and standard output for the other formats.",
        ),
    ] = None,
    history_files: Annotated[
        list[Path] | None,
        Option(
            "--history",
            help="An exported history or an earlier result. The report compares the run with it, and draws the trend."
            " Can be repeated.",
        ),
    ] = None,
) -> None:
    """Write a result as HTML or in another format.

    For a schedule, this is its latest finished run, with the trend of its history.
    """
    from latbench.regression.files import read_history, read_result

    inputs = list(history_files or [])
    if is_file(source):
        inputs += [Path(source), Path(source, "result.json")]
    if output and output.resolve() in map(Path.resolve, inputs):
        raise BadInput(f"--output: {output} is an input and would be overwritten; choose another name")
    history = read_history(history_files) if history_files else None
    if is_file(source):
        result = read_result(Path(source))
    else:
        result, history, _ = result_in_cluster(cluster, source, history)
    suffix = output.suffix.lower() if output else ""
    _write_report(result, history, format_name or _FORMAT_BY_SUFFIX.get(suffix, "html"), output)


def result_in_cluster(
    cluster: Cluster, source: str, history: "History | None"
) -> tuple["Result", "History | None", str]:
    """The result, the given history with the schedule's own added to it, and the namespace."""
    from latbench.kube.history import load_history
    from latbench.kube.status import status_of
    from latbench.kube.storage import read_result
    from latbench.spec.schedule import SCHEDULE_KIND

    with cluster.connect() as (api, namespace):
        resource = find_resource(api, namespace, source)
        is_schedule = resource["kind"] == SCHEDULE_KIND
        benchmark = last_finished_run(api, resource) if is_schedule else resource
        result = read_result(api, benchmark)
        if not result:
            status = status_of(benchmark)
            why = f"it is {status.phase}: {status.message or 'waiting for the operator'}"
            raise CannotMeasure(FaultReason.NO_RESULT, f"{benchmark['metadata']['name']} has no result; {why}")
        if is_schedule:
            stored = load_history(api, namespace, resource["metadata"]["name"])
            history = stored.merged(history.runs if history else [])
    return result, history, namespace


def _write_report(result: "Result", history: "History | None", format_name: FormatName, output: Path | None) -> None:
    from latbench.cli.output import write_file
    from latbench.report.formats import FORMATS
    from latbench.report.html import render
    from latbench.report.trend import compared_with

    if history:
        result = compared_with(result, history)
    if format_name == "html":
        text = render(result, history)
        output = output or Path(FORMATS["html"].file_name)
    else:
        text = FORMATS[format_name].render(result)
    if output is None or output == Path("-"):
        echo(text.encode(), nl=False)
    else:
        write_file(output, text)
        echo(f"Wrote {output}", err=True)


def compare(
    files: Annotated[
        list[Path],
        Argument(
            metavar="BASELINE... CANDIDATE",
            help="Result files or their folders. The last is the candidate, which is compared with the others."
            " A baseline can also be an exported history.",
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder to write the compared result to, in every format.")
    ] = None,
    min_change: Annotated[
        float | None,
        Option(
            help="The smallest change to report, such as 0.1 for 10%.", show_default="the candidate's gate.minChange"
        ),
    ] = None,
) -> None:
    """Check a result for regressions against earlier ones.

    The comparison is printed as Markdown.

    Exit codes: 0 passed, 1 a regression or a missed objective, 2 bad input, 3 could not be compared.
    """
    from latbench.cli.output import prepare_folder, write_files
    from latbench.regression.files import read_history, read_result
    from latbench.regression.gate import gate
    from latbench.report.formats import FORMATS
    from latbench.result.run import EXIT_CODES
    from latbench.spec.gate import Gate

    if len(files) < 2:
        raise BadInput("name at least one baseline, then the candidate")
    candidate = read_result(files[-1])
    settings = Gate.model_validate(candidate.spec.get("gate") or {})
    if min_change is not None:
        if not 0 <= min_change <= 1:
            raise BadInput(f"--min-change is {min_change:g}; write a share from 0 to 1, such as 0.1 for 10%")
        settings = settings.model_copy(update={"min_change": min_change})
    result = gate(candidate, read_history(files[:-1]), settings, required=True)
    echo(FORMATS["markdown"].render(result), nl=False)
    if output:
        prepare_folder(output)
        write_files(result, output, *FORMATS)
    raise Exit(EXIT_CODES[result.verdict.phase])
