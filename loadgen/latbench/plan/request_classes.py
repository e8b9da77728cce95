"""Resolves the classes of request in a stage. A stage's settings override a class's, and those the workload's."""

from typing import Any

from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages
from latbench.spec.workload import RequestClass, Shape

DEFAULT_PROMPT_TOKENS = 800


def classes_in(spec: BenchmarkSpec, stage: Stage | None) -> list[RequestClass]:
    """The resolved classes. Their prompt_tokens is unset only where a dataset gives the prompt."""
    workload = spec.workload
    stage_overrides = stage.workload if stage else None
    resolved = []
    for request_class in workload.mix or [RequestClass(name="all")]:
        fields: dict[str, Any] = {}
        extra_body: dict[str, Any] = {}
        for layer in (workload, request_class, stage_overrides):
            if layer:
                fields |= {name: getattr(layer, name) for name in Shape.model_fields if getattr(layer, name)}
                extra_body |= layer.extra_body or {}
        fields["extra_body"] = extra_body
        if not workload.dataset:
            fields.setdefault("prompt_tokens", DEFAULT_PROMPT_TOKENS)
        resolved.append(request_class.model_copy(update=fields))
    return resolved


def all_classes(spec: BenchmarkSpec) -> list[RequestClass]:
    """The resolved classes of every stage."""
    stages = expand_stages(spec.load)
    if not stages:
        return classes_in(spec, None)
    return [request_class for stage in stages for request_class in classes_in(spec, stage)]


def turns_of(request_class: RequestClass) -> int:
    return request_class.conversation.turns if request_class.conversation else 1


def has_conversations(spec: BenchmarkSpec) -> bool:
    layers = [spec.workload, *(spec.workload.mix or []), *(stage.workload for stage in spec.load.stages or [])]
    return any(layer and layer.conversation for layer in layers)
