"""The formats that a result can be written in."""

import json
from collections.abc import Callable
from typing import NamedTuple

from latbench.report.csv import render_csv
from latbench.report.junit import render_junit
from latbench.report.markdown import render_markdown
from latbench.result.run import Result


class Format(NamedTuple):
    file_name: str
    render: Callable[[Result], str]


def render_json(result: Result) -> str:
    return result.model_dump_json(exclude_none=True, indent=2) + "\n"


def render_html(result: Result) -> str:
    # Jinja is slow to import, and this module is loaded before a run's first request.
    from latbench.report.html import render

    return render(result)


def render_schema() -> str:
    """The JSON Schema of result.json, as published in docs/result.schema.json."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Result.model_json_schema()}
    return json.dumps(schema, indent=1) + "\n"


FORMATS = {
    "json": Format("result.json", render_json),
    "html": Format("report.html", render_html),
    "markdown": Format("summary.md", render_markdown),
    "junit": Format("junit.xml", render_junit),
    "csv": Format("stages.csv", render_csv),
}
