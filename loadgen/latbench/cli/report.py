"""`latbench report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option, echo

from latbench.cli.kube import Context, Kubeconfig, Namespace, cluster
from latbench.cli.source import Source, find, is_file, last_run
from latbench.errors import BadInput, CannotMeasure

if TYPE_CHECKING:
    from latbench.regression.history import History
    from latbench.result.run import Result

FormatName = Literal["html", "markdown", "junit", "csv", "json"]
_BY_SUFFIX: dict[str, FormatName] = {".md": "markdown", ".xml": "junit", ".csv": "csv", ".json": "json"}


def report(
    source: Source,
    form: Annotated[
        FormatName | None, Option("--format", help="Default: as the output's name ends, or else html.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write. Default: report.html for html, else stdout.")
    ] = None,
    history: Annotated[
        list[Path] | None,
        Option(help="An exported history or an earlier result, to judge by and to draw the trend. Can be repeated."),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Write a result as a report, or in another format.

    For a schedule, this is its latest run, with the trend of its history.
    """
    from latbench.regression.files import read_history, read_result

    inputs = [*([Path(source), Path(source, "result.json")] if is_file(source) else []), *(history or [])]
    if output and output.resolve() in map(Path.resolve, inputs):
        raise BadInput(f"--output: {output} is an input and would be overwritten; choose another name")
    earlier = read_history(history) if history else None
    if is_file(source):
        return write_report(read_result(Path(source)), earlier, form, output)

    from latbench.kube.history import load_history
    from latbench.kube.status import status_of
    from latbench.kube.storage import read_result as read_stored
    from latbench.spec.schedule import SCHEDULE_KIND

    with cluster(namespace, context, kubeconfig) as (api, namespace):
        benchmark = find(api, namespace, source)
        if schedule := benchmark if benchmark["kind"] == SCHEDULE_KIND else None:
            benchmark = last_run(api, schedule)
        if not (result := read_stored(api, benchmark)):
            status = status_of(benchmark)
            why = f"it is {status.phase}: {status.message or 'waiting for the operator'}"
            raise CannotMeasure("NoResult", f"{benchmark['metadata']['name']} has no result; {why}")
        if schedule:
            earlier = load_history(api, namespace, schedule["metadata"]["name"]).merged(earlier.runs if earlier else [])
    return write_report(result, earlier, form, output)


def write_report(result: "Result", history: "History | None", form: FormatName | None, output: Path | None) -> None:
    from latbench.cli.output import write_file
    from latbench.report.formats import FORMATS
    from latbench.report.html import render
    from latbench.report.trend import judged_by

    if history:
        result = judged_by(result, history)
    form = form or _BY_SUFFIX.get(output.suffix.lower() if output else "", "html")
    text = render(result, history) if form == "html" else FORMATS[form].render(result)
    output = output or Path(FORMATS[form].file_name if form == "html" else "-")
    if output == Path("-"):
        echo(text.encode(), nl=False)
        return
    write_file(output, text)
    echo(f"Wrote {output}", err=True)
