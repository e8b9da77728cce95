"""What a pod asks for, as the scheduler and a ResourceQuota count it."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from latbench.kube.api import Object

Amounts = dict[str, Decimal]
_GIB = 2**30


def amounts(quantities: Object | None) -> Amounts:
    return {name: parse_quantity(quantity) for name, quantity in (quantities or {}).items()}  # type: ignore[no-untyped-call]


def total(parts: Iterable[Amounts]) -> Amounts:
    summed: Amounts = defaultdict(Decimal)
    for part in parts:
        for name, amount in part.items():
            summed[name] += amount
    return dict(summed)


def resources_of(pod: Object, bound: str = "requests") -> Amounts:
    """`bound` is requests or limits. An init container runs alone, unless it is a sidecar."""

    def of(container: Object) -> Amounts:
        return amounts(container.get("resources", {}).get(bound))

    spec = pod["spec"]
    sidecars = [container for container in spec.get("initContainers", []) if container.get("restartPolicy")]
    needed = total(map(of, spec["containers"] + sidecars))
    for container in spec.get("initContainers", []):
        needed |= {name: amount for name, amount in of(container).items() if amount > needed.get(name, 0)}
    return needed | of(spec)


def shown(name: str, amount: Decimal) -> str:
    is_bytes = name.endswith(("memory", "storage"))
    return f"{float(amount / _GIB):.4g}Gi" if is_bytes else f"{float(amount):g}"
