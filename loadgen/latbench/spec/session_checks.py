"""Checks the settings of conversations and recorded sessions against the rest of a spec."""

from collections.abc import Iterator

from pydantic.alias_generators import to_camel

from latbench.latency import LATENCIES
from latbench.spec.load import Load, Stage
from latbench.spec.objective import Objective
from latbench.spec.stages import expand_stages
from latbench.spec.workload import RequestClass, Shape, Workload

_GIVEN_BY_THE_FILE = ("prompt_tokens", "output_tokens", "shared_prefix", "images")
_PAUSES_AND_LENGTHS = {"think_time", "turn_tokens", "compaction"}


def _recorded_violations(workload: Workload, load: Load) -> Iterator[str]:
    if workload.is_pooling:
        yield f"api: {workload.api} has no conversations; remove workload.sessions"
    if load.replay or workload.dataset or workload.mix:
        yield "workload.sessions gives all the requests; remove load.replay, workload.dataset and workload.mix"
    layers: list[Shape] = [workload, *(stage.workload for stage in expand_stages(load) if stage.workload)]
    for layer in layers:
        fields = [to_camel(field) for field in _GIVEN_BY_THE_FILE if getattr(layer, field)]
        if layer.conversation:
            written = layer.conversation.model_dump(include=_PAUSES_AND_LENGTHS, exclude_defaults=True)
            fields += [f"conversation.{field}" for field in written]
        if fields:
            yield f"workload.sessions gives each request's lengths and pause; remove {', '.join(fields)}"


def _class_violations(request_class: RequestClass) -> Iterator[str]:
    conversation = request_class.conversation
    if conversation and conversation.turns is None:
        yield "conversation.turns is missing; it is required, unless workload.sessions gives the turns"
    if conversation and conversation.compaction and not request_class.prompt_tokens:
        yield "conversation.compaction is for synthetic prompts; remove it or workload.dataset"


def _session_metric(objectives: list[Objective] | None) -> str | None:
    metrics = [objective.metric for objective in objectives or []]
    return next((metric for metric in metrics if LATENCIES[metric].is_per_session), None)


def session_violations(workload: Workload, load: Load, objectives: list[Objective] | None) -> Iterator[str]:
    if workload.sessions:
        yield from _recorded_violations(workload, load)
        return
    advice = "times whole conversations; set workload.conversation or workload.sessions"
    stages: list[Stage | None] = [*expand_stages(load)]
    for stage in stages or [None]:
        classes = workload.request_classes(stage.workload if stage else None)
        for request_class in classes:
            yield from _class_violations(request_class)
        if stage and not stage.judge:
            continue
        if (metric := _session_metric(objectives)) and not any(each.conversation for each in classes):
            yield f"objectives: {metric} {advice}"
        for request_class in classes:
            if (metric := _session_metric(request_class.objectives)) and not request_class.conversation:
                yield f"objectives of class {request_class.name}: {metric} {advice}"
