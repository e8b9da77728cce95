"""Whether a ResourceQuota has room for all of a target's pods at once. Admission weighs only one at a time."""

from decimal import Decimal
from typing import NamedTuple

from latbench.kube.api import Object
from latbench_operator.names import name_of
from latbench_operator.precheck.resources import Amounts, amounts, resources_of, shown, total

# The control channel and the measurements.
_CONFIG_MAPS = {"configmaps": Decimal(2), "count/configmaps": Decimal(2)}


class Shortfall(NamedTuple):
    message: str
    is_permanent: bool
    """Whether the quota would be too small even with nothing else in the namespace."""


def _in_scope(pod: Object, scope: Object) -> bool:
    if scope["scopeName"] != "PriorityClass":
        # Each of latbench's pods has a deadline and requests.
        return scope["scopeName"] in ("Terminating", "NotBestEffort")
    priority_class, operator = pod["spec"].get("priorityClassName"), scope.get("operator", "Exists")
    matches = priority_class in scope["values"] if scope.get("values") else bool(priority_class)
    return matches == (operator in ("In", "Exists"))


def _usage(pod: Object) -> Amounts:
    requests = resources_of(pod)
    usage = {"pods": Decimal(1), "count/pods": Decimal(1), **requests}
    usage |= {f"requests.{name}": amount for name, amount in requests.items()}
    return usage | {f"limits.{name}": amount for name, amount in resources_of(pod, "limits").items()}


def shortfall(quota: Object, pods: list[Object]) -> Shortfall | None:
    """`pods` are as the API server admits them, with the defaults of any LimitRange."""
    spec = quota["spec"]
    scopes = [{"scopeName": name} for name in spec.get("scopes", [])]
    scopes += spec.get("scopeSelector", {}).get("matchExpressions", [])
    counted = [pod for pod in pods if all(_in_scope(pod, scope) for scope in scopes)]
    needed, used = total([*map(_usage, counted), _CONFIG_MAPS]), amounts(quota.get("status", {}).get("used"))
    found = []
    for name, hard in amounts(spec.get("hard")).items():
        if name in needed and needed[name] + used.get(name, 0) > hard:
            in_use = f", of which {shown(name, used[name])} is in use" if used.get(name) else ""
            message = (
                f"the server and the load pods together need {shown(name, needed[name])} {name}, and ResourceQuota"
                f" {name_of(quota)} allows {shown(name, hard)}{in_use}"
            )
            found.append(Shortfall(message, needed[name] > hard))
    return max(found, key=lambda each: each.is_permanent, default=None)
