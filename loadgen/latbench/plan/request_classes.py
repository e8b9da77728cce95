"""Lists the classes of request that a stage or a whole run sends."""

from statistics import fmean

from latbench.plan.lengths import turn_quantiles
from latbench.spec.benchmark import BenchmarkSpec
from latbench.spec.load import Stage
from latbench.spec.stages import expand_stages
from latbench.spec.workload import DEFAULT_QUERY_TOKENS, RequestClass


def classes_in(spec: BenchmarkSpec, stage: Stage | None) -> list[RequestClass]:
    """The resolved classes. Their prompt_tokens is unset only where a dataset gives the prompt."""
    return spec.workload.request_classes(stage.workload if stage else None)


def all_classes(spec: BenchmarkSpec) -> list[RequestClass]:
    """The resolved classes of every stage."""
    stages = expand_stages(spec.load)
    if not stages:
        return classes_in(spec, None)
    return [request_class for stage in stages for request_class in classes_in(spec, stage)]


def turns_of(request_class: RequestClass) -> int:
    """The most turns that one of its conversations has."""
    return turn_quantiles(request_class)[-1]


def mean_turns_of(request_class: RequestClass) -> float:
    return fmean(turn_quantiles(request_class))


def query_tokens_of(spec: BenchmarkSpec, request_class: RequestClass) -> int:
    return request_class.query_tokens or DEFAULT_QUERY_TOKENS if spec.workload.api == "Rerank" else 0


def has_images(spec: BenchmarkSpec) -> bool:
    return any(each.images and each.images.count != 0 for each in all_classes(spec))


def has_conversations(spec: BenchmarkSpec) -> bool:
    layers = [spec.workload, *(spec.workload.mix or []), *(stage.workload for stage in spec.load.stages or [])]
    return spec.workload.sessions is not None or any(layer and layer.conversation for layer in layers)
