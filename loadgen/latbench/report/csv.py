"""Renders a result as CSV, with a row for each stage of each target, and for each request class and turn."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from latbench.result.formatting import second_run_stages
from latbench.result.run import Result

_FIRST_COLUMNS = ["benchmark", "finishedAt", "target", "stage", "class", "turn"]


def as_text(cell: str) -> str:
    """Escapes text that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _cells(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Columns are named by their path in result.json. Lists are left out."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _cells(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, bool):
        yield path, str(value).lower()
    elif isinstance(value, str):
        yield path, as_text(value)
    elif not isinstance(value, list):
        yield path, value


def _rows(result: Result) -> Iterator[dict[str, Any]]:
    run = result.stored()
    for target, measured in zip(run["targets"], result.targets, strict=True):
        shared = {"benchmark": run["name"], "finishedAt": run["finishedAt"], "target": target["name"]}
        target["setup"].pop("cacheConfig", None)
        for field in ("env", "resources"):
            # One column each, as their names are the user's text and differ between targets.
            if values := target["setup"].pop(field, None):
                target["setup"][field] = " ".join(f"{name}={value}" for name, value in values.items())
        about = {key: target[key] for key in ("setup", "capacity", "error") if key in target}
        if result.currency:
            about["currency"] = result.currency
        if not target["stages"]:
            yield shared | about
        for stage in [*target["stages"], *(each.stored() for each in second_run_stages(measured))]:
            place = shared | {"stage": stage.pop("name")}
            summaries = {
                "problems": " ".join(each["kind"] for each in stage["problems"]),
                "attempts": len(stage.get("discardedAttempts", [])) + 1,
            }
            yield place | stage | summaries | about
            for column, parts in (("class", "classes"), ("turn", "turns")):
                for part in stage.get(parts, []):
                    yield place | {column: part.pop("name"), "valid": stage["valid"]} | part | about


def render_csv(result: Result) -> str:
    rows = [dict(_cells(row)) for row in _rows(result)]
    text = io.StringIO()
    columns = dict.fromkeys([*_FIRST_COLUMNS, *(column for row in rows for column in row)])
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
