"""`latbench compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from latbench.errors import BadInput


def compare(
    files: Annotated[
        list[Path],
        Argument(
            metavar="BASELINE... CANDIDATE",
            help="Result files or their directories, the candidate last. A baseline can also be an exported history.",
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for the judged result, in every format.")
    ] = None,
    min_change: Annotated[
        float | None,
        Option(help="Smallest change worth reporting, as a share.", show_default="the candidate's gate.minChange"),
    ] = None,
) -> None:
    """Judge a result against earlier ones, and print the comparison as Markdown.

    Exits with 0 if it passed, 1 for a regression or a missed objective, 2 for bad input, 3 if it could not be judged.
    """
    # Imported here, so that `latbench --help` stays fast.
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
