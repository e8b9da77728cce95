"""A comparison's ranking as a table, with each figure's range. Every format shows these rows."""

from collections.abc import Iterator

from latbench.report.tables import EXPLANATION, Cell, Row, target_cell
from latbench.report.views import RunView
from latbench.result.cost import Comparison, Standing
from latbench.result.formatting import cost_heading, counted, describe_range, number, price, token_cost_heading
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.target import Price
from latbench.verdict.cost import rents_gpus

_PRICED_UNITS = {
    "per_gpu_hour": "a GPU hour",
    "per_million_input_tokens": "per million input tokens",
    "per_million_cached_input_tokens": "per million cached tokens",
    "per_million_output_tokens": "per million output tokens",
    "per_request": "a request",
}


def _price_of(spec: BenchmarkSpec, standing: Standing) -> Price | None:
    return next((target.price for target in spec.targets if target.name == standing.name), None)


def _describe_price(parts: Price | None, currency: str | None) -> str:
    amounts = {unit: getattr(parts, field, None) for field, unit in _PRICED_UNITS.items()}
    return ", ".join(f"{price(amount, currency)} {unit}" for unit, amount in amounts.items() if amount is not None)


def _bounded(is_bound: object, sign: str, value: float | None) -> str:
    return f"{sign} {number(value)}" if is_bound and value is not None else number(value)


def capacity_cell(standing: Standing) -> Cell:
    low, high = standing.capacity_low, standing.capacity_high
    spread = f"may be as low as {number(low)}" if low and not high else describe_range(low, high)
    return Cell(_bounded(standing.is_open_ended, "≥", standing.capacity_per_second), spread)


def monthly_cost_cell(standing: Standing) -> Cell:
    spread = "" if standing.monthly_cost is None else describe_range(standing.cost_low, standing.cost_high)
    return Cell(_bounded(standing.may_need_fewer_replicas, "≤", standing.monthly_cost), spread)


def unit_cost_cell(spec: BenchmarkSpec, standing: Standing, value: float | None) -> Cell:
    """A cost at capacity, by the token or by the request. Its range is in proportion to that of a request."""
    per_thousand = standing.cost.per_thousand_requests if standing.cost else None
    spread = ""
    if value and per_thousand and standing.monthly_cost is None and standing.cost_low and standing.cost_high:
        spread = describe_range(value * standing.cost_low / per_thousand, value * standing.cost_high / per_thousand)
    return Cell(_bounded(rents_gpus(_price_of(spec, standing)) and standing.is_open_ended, "≤", value), spread)


def cells(spec: BenchmarkSpec, comparison: Comparison, standing: Standing) -> dict[str, Cell]:
    """By heading. Beside the cost of a month, costs at capacity would be a second answer, so they are left out."""
    currency, cost = comparison.currency, standing.cost
    row = {
        "Target": Cell(standing.name),
        "Rank": Cell(str(standing.rank or "none")),
        cost_heading("Cost a month", currency): monthly_cost_cell(standing),
        "Replicas": Cell(_bounded(standing.may_need_fewer_replicas, "≤", standing.replicas)),
    }
    if comparison.basis == "CostAtCapacity":
        per_request = unit_cost_cell(spec, standing, cost.per_thousand_requests if cost else None)
        per_token = unit_cost_cell(spec, standing, cost.per_million_tokens if cost else None)
        row[cost_heading("Cost per 1,000 requests", currency)] = per_request
        row[token_cost_heading(spec.workload.is_pooling, currency)] = per_token
    return row | {
        "Capacity, requests/s": capacity_cell(standing),
        "Price": Cell(_describe_price(_price_of(spec, standing), currency)),
        "Limited by": Cell(standing.binding or ""),
    }


def text_rows(spec: BenchmarkSpec, comparison: Comparison) -> list[dict[str, str]]:
    """With each range in brackets, and without the columns that are empty."""
    rows = [
        {
            heading: f"{cell.text} ({cell.subtext})" if cell.subtext else cell.text
            for heading, cell in cells(spec, comparison, standing).items()
        }
        for standing in comparison.ranking
    ]
    return [{heading: text for heading, text in row.items() if any(each[heading] for each in rows)} for row in rows]


def explanation(standing: Standing) -> str:
    """Why the target did not win, and from which load it beats a hosted API."""
    unranked = f"It has no rank: {standing.unranked.removesuffix('.')}." if standing.unranked else None
    rate = standing.break_even_per_second
    break_even = None if rate is None else f"It costs less than the hosted API from {number(rate)} requests/s."
    return " ".join(filter(None, [unranked, standing.explanation, break_even]))


def html_rows(run: RunView, comparison: Comparison) -> Iterator[Row]:
    highest_cost = max((standing.monthly_cost or 0 for standing in comparison.ranking), default=0)
    for target_view in run.target_views:
        if not (standing := target_view.standing):
            continue
        row = cells(run.spec, comparison, standing)
        wins = standing.rank == 1 and not comparison.undecided
        row["Target"] = target_cell(run, target_view)
        row["Rank"] = row["Rank"]._replace(css_class="pill good" if wins else "pill")
        if standing.monthly_cost:
            bar = standing.monthly_cost / highest_cost
            monthly = monthly_cost_cell(standing)._replace(css_class=f"c{target_view.colour}", bar=bar)
            row[cost_heading("Cost a month", comparison.currency)] = monthly
        for heading in ("Price", "Limited by"):
            row[heading] = row[heading]._replace(css_class="words")
        yield {**row, EXPLANATION: explanation(standing)}


def explanations(comparison: Comparison) -> Iterator[str]:
    return (f"{standing.name}: {text}" for standing in comparison.ranking if (text := explanation(standing)))


def describe_demand(comparison: Comparison) -> str:
    return (
        f"{number(comparison.rate)} requests/s for 730 hours a month,"
        f" with at least {number(100 * comparison.headroom)}% of each replica kept free"
    )


def describe_replicas(standing: Standing) -> str:
    if not standing.replicas:
        return "billed by use"
    return ("at most " if standing.may_need_fewer_replicas else "") + counted(standing.replicas, "replica")


def cheapest_at_other_loads(comparison: Comparison) -> str:
    """Empty where one target is the cheapest at every load."""
    ranges = comparison.cheapest_by_rate or []
    if len(ranges) < 2:
        return ""
    *lower, last = ranges
    parts = [f"{each.target} up to about {number(each.to_per_second, 2)}" for each in lower]
    parts.append(f"{last.target} (checked up to {number(last.to_per_second, 2)})")
    return f"The cheapest at other loads, in requests/s: {', then '.join(parts)}."
