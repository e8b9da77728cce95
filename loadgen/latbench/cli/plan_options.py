"""Reads the options of `latbench plan` into a spec and objectives, which check the values as a manifest's are."""

from typing import Any

from latbench.errors import BadInput
from latbench.manifest.reader import parse_spec
from latbench.manifest.validation import parse
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.objective import Objective


def _number(option: str, text: str, example: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise BadInput(f"{option}: {text!r} is not a number; write it as in {example}") from None
    return int(value) if value.is_integer() else value


def parse_objective(text: str) -> Objective:
    example = "ttft:95:300ms"
    if text.count(":") != 2:
        raise BadInput(f"--objective: {text!r} is not METRIC:PERCENTILE:MAX; write it as in {example}")
    metric, percentile, limit = text.lower().split(":")
    fields = {"metric": metric, "percentile": _number("--objective", percentile.removeprefix("p"), example)}
    return parse(Objective, fields | {"max": limit}, ("--objective",))


def check_target_name(option: str, name: str, spec: dict[str, Any]) -> None:
    if name not in (names := [target["name"] for target in spec["targets"]]):
        raise BadInput(f"{option}: the result has no target {name!r}; it has {', '.join(names)}")


def changed_spec(
    spec: dict[str, Any], prices: list[str], rate: float | None, headroom: float | None, currency: str | None
) -> BenchmarkSpec:
    """What is not given stays as it is."""
    targets = {target["name"]: dict(target) for target in spec["targets"]}
    for text in prices:
        place, equals, amount = text.partition("=")
        if not equals:
            raise BadInput(f"--price: {text!r} is not NAME=PRICE; write it as in h100=2.5")
        name, dot, field = place.rpartition(".")
        if place in targets or not dot:
            name, field = place, ""
        check_target_name("--price", name, spec)
        price = targets[name].get("price") or {}
        if not field and price.keys() - {"gpus"} and "perGpuHour" not in price:
            raise BadInput(f"--price: {name} is billed by use; name a part, as in {name}.{min(price)}={amount}")
        targets[name]["price"] = price | {field or "perGpuHour": _number("--price", amount, "h100=2.5")}
    demand = {key: value for key, value in {"rate": rate, "headroom": headroom}.items() if value is not None}
    changes = {
        "targets": list(targets.values()),
        "demand": (spec.get("demand") or {}) | demand,
        "currency": currency or spec.get("currency"),
    }
    return parse_spec(spec | changes, new=False)
