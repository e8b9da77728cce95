"""Prints the answer of `latbench plan`."""

from typer import echo

from latbench.capacity.planning import Answer, ScalePoint, scale_point
from latbench.cli.cluster import checked_name
from latbench.cli.display import show_comparison, show_paragraph
from latbench.errors import BadInput
from latbench.performance.what_if import Question
from latbench.report.keda import render_scaled_object
from latbench.result.cost import Comparison
from latbench.result.formatting import counted, number
from latbench.spec.benchmark import BenchmarkSpec


def show_json(comparison: Comparison) -> None:
    echo(comparison.model_dump_json(exclude_none=True, indent=2))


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
    show_comparison(spec, comparison)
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
