"""Works out each class of request in a stage: the stage's overrides, over the class's, over the workload's."""

from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages
from latbench.spec.workload import RequestClass, Shape

DEFAULT_PROMPT_TOKENS = 800


def classes_in(spec: BenchmarkSpec, stage: Stage | None) -> list[RequestClass]:
    """prompt_tokens stays unset only where a dataset gives the prompt."""
    workload, resolved = spec.workload, []
    for own in workload.mix or [RequestClass(name="all")]:
        layers = [layer for layer in (workload, own, stage and stage.workload) if layer]
        fields = {name: value for layer in layers for name in Shape.model_fields if (value := getattr(layer, name))}
        fields["extra_body"] = {name: value for layer in layers for name, value in (layer.extra_body or {}).items()}
        if not workload.dataset:
            fields.setdefault("prompt_tokens", DEFAULT_PROMPT_TOKENS)
        resolved.append(own.model_copy(update=fields))
    return resolved


def all_classes(spec: BenchmarkSpec) -> list[RequestClass]:
    stages: list[Stage | None] = [*expand_stages(spec.load)]
    return [shape for stage in stages or [None] for shape in classes_in(spec, stage)]


def has_conversations(spec: BenchmarkSpec) -> bool:
    layers = [spec.workload, *(spec.workload.mix or []), *(stage.workload for stage in spec.load.stages or [])]
    return any(layer and layer.conversation for layer in layers)
