"""Renders a result as one HTML file that opens offline."""

import base64
import hashlib
import json
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from latbench.latency import LATENCIES
from latbench.regression.formatting import describe_baseline, describe_change
from latbench.regression.history import History
from latbench.report import answer, charts, ranking, setup, tables
from latbench.report.conditions import conditions
from latbench.report.model_charts import model_charts
from latbench.report.remarks import describe_method, remark_lines, target_remarks
from latbench.report.timeline import timelines
from latbench.report.trend import trends
from latbench.report.tuning import tuning_views
from latbench.report.views import run_view
from latbench.result.formatting import number
from latbench.result.run import Result
from latbench.verdict.budget import describe_spend
from latbench.verdict.diagnosis import diagnose, time_split

_HERE = Path(__file__).parent


def _script() -> str:
    parts = [f"/*! {path.name}\n{path.read_text('utf-8')}*/" for path in sorted(_HERE.glob("vendor/*.LICENSE"))]
    parts += [path.read_text("utf-8") for path in (*sorted(_HERE.glob("vendor/*.js")), _HERE / "report.js")]
    return "\n".join(parts)


def fold(lines: list[str], limit: int) -> tuple[list[str], list[str]]:
    """The lines to show, and those to hide behind "more".

    Of lines that differ only in their first word and their numbers, one is shown, so that others stay in sight.
    """
    if len(lines) <= limit:
        return lines, []
    first_by_pattern: dict[str, str] = {}
    for line in lines:
        first_by_pattern.setdefault(re.sub(r"^\S+|[\d.,]+", "", line), line)
    shown = list(first_by_pattern.values())[:limit]
    return shown, [line for line in lines if line not in shown]


def render(result: Result, history: History | None = None) -> str:
    """With a history, the report also has the trend."""
    templates = Environment(
        loader=FileSystemLoader(_HERE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.policies["json.dumps_function"] = lambda value, **_: json.dumps(value, separators=(",", ":"))
    templates.filters.update(
        fold=fold,
        number=number,
        change=describe_change,
        diagnose=diagnose,
        time_split=time_split,
        headings=tables.headings,
    )
    run = run_view(result)
    script = _script()
    return templates.get_template("report.html").render(
        run=run,
        result=result,
        answer=answer,
        ranking=ranking,
        conditions=conditions(run.spec, result.targets, result.comparison),
        latencies=LATENCIES.values(),
        target_remarks=lambda target: remark_lines(target, target_remarks(target)),
        has_time_section=any(time_split(stage) or (stage.e2e_ms and diagnose(stage)) for stage in run.stages),
        charts=charts,
        model_charts=model_charts(run),
        tunings=tuning_views(result),
        describe_baseline=describe_baseline,
        describe_method=describe_method,
        describe_spend=describe_spend,
        tables=tables,
        setup=setup,
        timelines=timelines(run),
        trends=trends(result, history) if history else None,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
