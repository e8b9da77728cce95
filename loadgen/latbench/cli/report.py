"""`latbench report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, echo

from latbench.errors import BadInput

if TYPE_CHECKING:
    from latbench.regression.history import History
    from latbench.result.run import Result

FormatName = Literal["html", "markdown", "junit", "csv", "json"]
_BY_SUFFIX: dict[str, FormatName] = {".md": "markdown", ".xml": "junit", ".csv": "csv", ".json": "json"}


def report(
    source: Annotated[Path, Argument(metavar="RESULT", help="A result.json, or the folder that holds one.")],
    form: Annotated[
        FormatName | None, Option("--format", help="Default: as the output's name ends, or else html.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write. Default: report.html for html, else stdout.")
    ] = None,
    history: Annotated[
        list[Path] | None, Option(help="An exported history or an earlier result, to draw the trend. Can be repeated.")
    ] = None,
) -> None:
    """Write a result as a report, or in another format."""
    from latbench.regression.files import read_history, read_result

    if output and output.resolve() in [path.resolve() for path in (source, source / "result.json", *(history or []))]:
        raise BadInput(f"--output: {output} is an input and would be overwritten; choose another name")
    write_report(read_result(source), read_history(history) if history else None, form, output)


def write_report(result: "Result", history: "History | None", form: FormatName | None, output: Path | None) -> None:
    from latbench.export.formats import FORMATS
    from latbench.report import render

    form = form or _BY_SUFFIX.get(output.suffix.lower() if output else "", "html")
    text = render(result, history) if form == "html" else FORMATS[form].render(result)
    output = output or Path(FORMATS[form].file_name if form == "html" else "-")
    if output == Path("-"):
        echo(text.encode(), nl=False)
        return
    try:
        output.write_bytes(text.encode())
    except OSError as error:
        raise BadInput(f"--output: cannot write {output} ({error.strerror})") from None
    echo(f"Wrote {output}", err=True)
