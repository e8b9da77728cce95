"""Chooses which of a metric's series to add up, by their labels."""

from collections.abc import Iterable, Iterator, Mapping

from latbench.engines import ENGINES

_REQUIRED_LABELS = {name: labels for engine in ENGINES for name, labels in engine.metrics.required_labels.items()}
_COPY_LABELS = {
    name: engine.metrics.copy_labels
    for engine in ENGINES
    if engine.metrics.copy_labels
    for names in engine.metrics.names.values()
    for name in names
}
NAMES_WITH_A_CHOICE = _REQUIRED_LABELS.keys() | _COPY_LABELS.keys()
"""The labels of any other metric do not matter."""

Series = tuple[str, Mapping[str, str], float]
"""A metric's name, labels and value in one scrape."""


def selected(scrape: Iterable[Series]) -> Iterator[tuple[str, float]]:
    """The names and values of the series that count. Of several copies the largest counts, as the others may lag."""
    copies: dict[tuple[str, frozenset[tuple[str, str]]], float] = {}
    for name, labels, value in scrape:
        if any(labels.get(label, "") != text for label, text in _REQUIRED_LABELS.get(name, {}).items()):
            continue
        if name in _COPY_LABELS:
            figure = name, frozenset(pair for pair in labels.items() if pair[0] not in _COPY_LABELS[name])
            copies[figure] = max(value, copies.get(figure, value))
        else:
            yield name, value
    for (name, _), value in copies.items():
        yield name, value
