"""`latbench plan`: what a result says about other prices, demand, objectives and lengths."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

from latbench.cli.cluster import Cluster, with_cluster_options
from latbench.cli.result_commands import result_in_cluster
from latbench.cli.source import Source, is_file


@with_cluster_options
def plan(
    cluster: Cluster,
    source: Source,
    demand: Annotated[float | None, Option(help="The requests a second to serve.")] = None,
    headroom: Annotated[float | None, Option(help="The share of each replica to keep free, such as 0.2.")] = None,
    prices: Annotated[
        list[str] | None,
        Option(
            "--price",
            metavar="NAME=PRICE",
            help="A target's price per GPU hour, such as h100=2.5. For another part of a price, write"
            " api.perMillionOutputTokens=0.4. Can be repeated.",
        ),
    ] = None,
    currency: Annotated[str | None, Option(help="A code such as USD. It labels costs, and converts none.")] = None,
    objectives: Annotated[
        list[str] | None,
        Option(
            "--objective",
            metavar="METRIC:PERCENTILE:MAX",
            help="Predict for this objective, such as ttft:95:300ms. Those on other metrics stay. Can be repeated.",
        ),
    ] = None,
    prompt_tokens: Annotated[int | None, Option(min=1, max=10**9, help="Predict for this mean prompt length.")] = None,
    output_tokens: Annotated[int | None, Option(min=1, max=10**9, help="Predict for this mean reply length.")] = None,
    format_name: Annotated[
        Literal["text", "json", "keda"],
        Option("--format", help="json is the result's comparison. keda is a ScaledObject for one target."),
    ] = "text",
    target: Annotated[str | None, Option(help="The target to scale. Default: the winner.")] = None,
    deployment: Annotated[
        str | None, Option(help="For keda: the Deployment to scale. Default: the one that was measured or copied.")
    ] = None,
    prometheus: Annotated[
        str | None, Option(metavar="URL", help="For keda: the address at which KEDA reaches Prometheus.")
    ] = None,
) -> None:
    """Rank a result again for other prices, demand, objectives or lengths.

    This needs no server, and changes nothing. Prices and demand are exact. Objectives and lengths are predicted by the
    model that a capacity search stored.

    Exit codes: 0 a target has a rank, 1 none has, 2 bad input or a question that the result cannot answer.
    """
    from latbench.capacity.planning import answer
    from latbench.cli import plan_options, plan_output
    from latbench.performance.what_if import Question
    from latbench.regression.files import read_result

    question = Question([*map(plan_options.parse_objective, objectives or [])], prompt_tokens, output_tokens)
    namespace = cluster.namespace
    if is_file(source):
        result = read_result(Path(source))
    else:
        result, _, namespace = result_in_cluster(cluster, source, None)
    spec = plan_options.changed_spec(result.spec, prices or [], demand, headroom, currency)
    if target:
        plan_options.check_target_name("--target", target, result.spec)
    found = answer(result, spec, question)
    if format_name == "json":
        plan_output.show_json(found.comparison)
    elif format_name == "keda":
        plan_output.show_keda(spec, found, question, target, namespace, deployment, prometheus)
    else:
        plan_output.show_text(spec, found, question, target)
    raise Exit(0 if any(standing.rank for standing in found.comparison.ranking) else 1)
