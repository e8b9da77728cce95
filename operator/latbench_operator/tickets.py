"""The queue for shared things. A ticket is a ConfigMap that never changes, so its resourceVersion is its place."""

from latbench.cluster.api import Object
from latbench.spec.benchmark import GROUP
from latbench_operator.children import BENCHMARK, COMPONENT, TARGET, Family, label, name_of

SELECTOR = f"{COMPONENT}=ticket"
_FOR = f"{GROUP}/for"


def ticket(family: Family, things: set[str]) -> Object:
    body = family.child("ConfigMap", "ticket")
    body["metadata"]["annotations"] = {_FOR: " ".join(sorted(things))}
    return body


def _things(body: Object) -> set[str]:
    return set(body["metadata"].get("annotations", {}).get(_FOR, "").split())


def holder(body: Object) -> str:
    return f"{label(body, BENCHMARK)}/{label(body, TARGET)}"


def ahead(own: Object, tickets: list[Object]) -> list[Object]:
    """The earlier tickets for any of the same things, the first first."""
    queue = sorted(tickets, key=lambda body: int(body["metadata"]["resourceVersion"]))
    place = [name_of(body) for body in queue].index(name_of(own))
    return [body for body in queue[:place] if _things(body) & _things(own)]
