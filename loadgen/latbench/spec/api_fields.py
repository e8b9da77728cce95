"""Finds the fields of a workload that its API cannot send."""

from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from latbench.spec.base import FreeForm
from latbench.spec.load import Stage
from latbench.spec.target import Target
from latbench.spec.workload import POOLING_APIS, Shape, Workload

_POOLING_ONLY = {"batch_size": POOLING_APIS, "query_tokens": ("Rerank",)}
_GENERATING_ONLY = ("output_tokens", "shared_prefix", "conversation", "give_up", "images")
_INPUT_FIELDS = ("input", "query", "documents", "texts")
_RESERVED_BY_RESPONSES = {
    "input": "use workload.dataset",
    "max_output_tokens": "set outputTokens",
    "previous_response_id": "set conversation.previousResponseId",
    "conversation": "set conversation.previousResponseId",
    "background": "a reply that is fetched later cannot be timed",
}


def _body_misfits(api: str, extra_body: FreeForm | None, stores_history: bool) -> Iterator[str]:
    body = extra_body or {}
    for field, advice in _RESERVED_BY_RESPONSES.items():
        if api == "Responses" and body.get(field):
            yield f"extraBody: remove {field}: {advice}"
    if stores_history and body.get("store") is False:
        yield "extraBody: remove store: conversation.previousResponseId needs the server to store its responses"


def _stores_history(shape: Shape | None) -> bool:
    return bool(shape and shape.conversation and shape.conversation.previous_response_id)


def _misfits(workload: Workload, shape: Shape) -> Iterator[str]:
    api = workload.api
    for field, apis in _POOLING_ONLY.items():
        if getattr(shape, field) and api not in apis:
            yield f"{to_camel(field)} goes only with api: {' or '.join(apis)}; remove it, or set workload.api"
    if shape.images and api == "Completions":
        yield "api: Completions takes no images; remove images, or set workload.api to Chat"
    if _stores_history(shape) and api != "Responses":
        yield "conversation.previousResponseId goes only with api: Responses; remove it, or set workload.api"
    yield from _body_misfits(api, shape.extra_body, _stores_history(shape))
    if workload.is_pooling:
        for field in _GENERATING_ONLY:
            if getattr(shape, field):
                yield f"api: {api} sends plain texts and generates no tokens; remove {to_camel(field)}"
        for field in (shape.extra_body or {}).keys() & _INPUT_FIELDS:
            yield f"extraBody: remove {field}: use workload.dataset"


def api_misfits(workload: Workload, stages: list[Stage], targets: list[Target]) -> Iterator[str]:
    """A message for each such field, which names where it is. `stages` are as run, with their sweeps expanded."""
    shapes: dict[str, Shape | None] = {"workload": workload}
    shapes |= {f"workload.mix[{each.name}]": each for each in workload.mix or []}
    shapes |= {f"stage {stage.name}": stage.workload for stage in stages}
    for place, shape in shapes.items():
        if shape:
            yield from (f"{place}: {message}" for message in _misfits(workload, shape))
    for target in targets:
        misfits = _body_misfits(workload.api, target.extra_body, any(map(_stores_history, shapes.values())))
        yield from (f"target {target.name}: {message}" for message in misfits)
