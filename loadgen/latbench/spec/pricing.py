"""The parts of a spec that only price what was measured. They can change during and after a run."""

from typing import Any

PRICING_FIELDS = ("demand", "currency")
"""With each target's price."""


def with_pricing(spec: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """The spec with the prices, demand and currency of `source`, and none of its own. Both are JSON."""
    prices = {target["name"]: target.get("price") for target in source.get("targets", [])}
    changed = _replaced(spec, {field: source.get(field) for field in PRICING_FIELDS})
    targets = [_replaced(target, {"price": prices.get(target["name"])}) for target in spec["targets"]]
    return changed | {"targets": targets}


def _replaced(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change to None removes the field."""
    return {key: value for key, value in (fields | changes).items() if value is not None or key not in changes}
