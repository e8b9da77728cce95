"""Prints the answer of `latbench plan`."""

from typer import echo

from latbench.capacity.planning import Answer, ScalePoint, scale_point
from latbench.cli.cluster import checked_name
from latbench.cli.display import aligned_columns, show_comparison, show_paragraph
from latbench.errors import BadInput
from latbench.performance.what_if import Question
from latbench.report.keda import render_scaled_object
from latbench.result.cost import Comparison, Standing
from latbench.result.formatting import cost_heading, counted, number
from latbench.spec.benchmark import BenchmarkSpec


def show_json(comparison: Comparison) -> None:
    echo(comparison.model_dump_json(exclude_none=True, indent=2))


def _cells(standing: Standing, currency: str | None, pays_rent: bool) -> dict[str, str]:
    def bounded(is_bound: bool | None, sign: str, value: float | None) -> str:
        return f"{sign} {number(value)}" if is_bound and value is not None else number(value)

    cost = standing.cost.per_thousand_requests if standing.cost else None
    may_need_fewer = standing.may_need_fewer_replicas
    return {
        "target": standing.name,
        "rank": str(standing.rank or "none"),
        "requests/s": bounded(standing.lower_bound, ">=", standing.capacity_per_second),
        "range": f"{number(standing.capacity_low)} to {number(standing.capacity_high)}" if standing.binding else "",
        "replicas": bounded(may_need_fewer, "<=", standing.replicas),
        cost_heading("a month", currency): bounded(may_need_fewer, "<=", standing.monthly_cost),
        cost_heading("1,000 requests", currency): bounded(standing.lower_bound and pays_rent, "<=", cost),
        "limited by": standing.binding or "",
    }


def _ranking_lines(found: Answer) -> list[str]:
    renters = {name for name, candidate in found.candidates.items() if candidate.rents_gpus}
    rows = [_cells(each, found.comparison.currency, each.name in renters) for each in found.comparison.ranking]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return aligned_columns([headings, *([row[heading] for heading in headings] for row in rows)])


def _describe(name: str, point: ScalePoint) -> str:
    text = (
        f"Scale {name} at {number(point.in_flight)} requests in flight a replica."
        f" A replica then takes {number(point.rate)} requests/s, and keeps {point.free_share:.0%} free."
    )
    if load := point.predicted:
        cache = f"{load.kv_tokens:,.0f} tokens in" if load.kv_share is None else f"{load.kv_share:.0%} of"
        text += f" The model predicts {load.running:.1f} running, {load.waiting:.1f} waiting and {cache} the KV cache."
    if point.replicas:
        text += f" The demand needs {counted(point.replicas, 'replica')}."
    return text


def _scale_point_of(spec: BenchmarkSpec, found: Answer, question: Question, name: str) -> ScalePoint:
    try:
        if name not in found.candidates:
            raise BadInput("it has no capacity")
        return scale_point(spec, found.candidates[name], question)
    except BadInput as why:
        raise BadInput(f"{name} has no load to scale at, as {why}") from None


def show_text(spec: BenchmarkSpec, found: Answer, question: Question, target: str | None) -> None:
    comparison = found.comparison
    if comparison.predicted_for:
        show_paragraph(f"Predicted for {comparison.predicted_for}:")
    if comparison.ranking:
        echo("\n".join(_ranking_lines(found)) + "\n")
    show_comparison(comparison)
    if name := target or comparison.winner:
        echo()
        try:
            show_paragraph(_describe(name, _scale_point_of(spec, found, question, name)))
        except BadInput as why:
            show_paragraph(str(why))


def show_keda(
    spec: BenchmarkSpec,
    found: Answer,
    question: Question,
    target: str | None,
    namespace: str | None,
    deployment: str | None,
    prometheus: str | None,
) -> None:
    if not (name := target or found.comparison.winner):
        raise BadInput("the ranking has no winner; name the target to scale with --target")
    written = next(each for each in spec.targets if each.name == name)
    if written.deployment:
        deployment = deployment or written.deployment.name
    elif written.managed:
        deployment = deployment or written.managed.from_deployment
    if not (namespace and deployment and prometheus):
        given = {"--namespace": namespace, "--deployment": deployment, "--prometheus": prometheus}
        raise BadInput(f"--format keda also needs {', '.join(option for option in given if not given[option])}")
    if not prometheus.startswith(("http://", "https://")):
        raise BadInput("--prometheus: write a URL such as http://prometheus.monitoring:9090")
    point, setup = _scale_point_of(spec, found, question, name), found.candidates[name].target.setup
    names = checked_name(namespace, "a namespace"), checked_name(deployment, "a Deployment")
    manifest = render_scaled_object(setup.server, *names, prometheus, point.in_flight)
    if setup.simulated:
        echo("# Simulated, not measured on GPUs.")
    echo(f"# {_describe(name, point)}\n{manifest}", nl=False)
