"""The queue for shared things. A ticket is a ConfigMap, which records its first resourceVersion as its place."""

from latbench.kube.api import Object
from latbench.spec.benchmark import GROUP
from latbench_operator.names import BENCHMARK, COMPONENT, RUN, TARGET, ChildNames, label

# A link shows that its target has started, and holds the same things, should the ticket be deleted.
SELECTOR = f"{COMPONENT} in (ticket, link)"
_FOR = f"{GROUP}/for"
_PLACE = f"{GROUP}/place"


def holding(body: Object, resources: set[str]) -> Object:
    return body | {"metadata": body["metadata"] | {"annotations": {_FOR: " ".join(sorted(resources))}}}


def lock(child_names: ChildNames, resources: set[str]) -> Object:
    return holding(child_names.child("ConfigMap", "ticket"), resources)


def _annotation(body: Object, key: str) -> str:
    return str(body["metadata"].get("annotations", {}).get(key, ""))


def has_place(body: Object) -> bool:
    return _annotation(body, _PLACE).isdecimal()


def place_record(body: Object) -> Object:
    """The patch that fixes a ticket's place, which any later write would otherwise move."""
    version = body["metadata"]["resourceVersion"]
    metadata = {"name": body["metadata"]["name"], "resourceVersion": version, "annotations": {_PLACE: version}}
    return {"metadata": metadata}


def _place(body: Object) -> int:
    return int(_annotation(body, _PLACE) if has_place(body) else body["metadata"]["resourceVersion"])


def _things(body: Object) -> set[str]:
    return set(_annotation(body, _FOR).split())


def _owner(body: Object) -> tuple[str, str]:
    return label(body, RUN), label(body, TARGET)


def holder(body: Object) -> str:
    return f"{label(body, BENCHMARK)}/{label(body, TARGET)}"


def ahead(own: Object, holdings: list[Object]) -> list[Object]:
    """The tickets and links for any of the same things that are earlier, or whose target has started. Tickets first."""
    started = {_owner(body) for body in holdings if label(body, COMPONENT) == "link"}
    rivals = [body for body in holdings if _owner(body) != _owner(own) and _things(body) & _things(own)]
    blocking = [body for body in rivals if _owner(body) in started or _place(body) < _place(own)]
    return sorted(blocking, key=lambda body: (label(body, COMPONENT) == "link", _place(body)))
