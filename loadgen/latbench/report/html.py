"""A result as one HTML file that opens offline."""

import base64
import hashlib
import json
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from latbench.regression.formatting import describe_change
from latbench.regression.history import History
from latbench.report import answer, charts, setup, tables
from latbench.report.timeline import timelines
from latbench.report.trend import trends
from latbench.report.views import outline
from latbench.result.formatting import number
from latbench.result.run import Result
from latbench.verdict.diagnosis import diagnose, split_time

_HERE = Path(__file__).parent


def _script() -> str:
    parts = [f"/*! {path.name}\n{path.read_text('utf-8')}*/" for path in sorted(_HERE.glob("vendor/*.LICENSE"))]
    parts += [path.read_text("utf-8") for path in (*sorted(_HERE.glob("vendor/*.js")), _HERE / "report.js")]
    return "\n".join(parts)


def render(result: Result, history: History | None = None) -> str:
    """With a history, the report also has the trend."""
    templates = Environment(
        loader=FileSystemLoader(_HERE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.policies["json.dumps_function"] = lambda value, **_: json.dumps(value, separators=(",", ":"))
    templates.filters.update(
        fold=answer.fold,
        number=number,
        change=describe_change,
        diagnose=diagnose,
        split=split_time,
        headings=tables.headings,
    )
    run, script = outline(result), _script()
    return templates.get_template("report.html").render(
        run=run,
        result=result,
        answer=answer,
        charts=charts,
        tables=tables,
        setup=setup,
        timelines=timelines(run),
        trends=trends(result, history) if history else None,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
