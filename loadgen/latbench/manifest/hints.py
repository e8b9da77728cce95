"""What a user may have meant by an unknown field or value: a misspelling, another tool's name, or a wrong level."""

import difflib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, get_args, get_origin

from pydantic.alias_generators import to_camel

from latbench.latency import LATENCIES
from latbench.spec.base import Model

Place = tuple[str, ...]
"""The names of the fields that lead to a field, and its own. The name of a list ends in `[]`."""

# What vllm bench, AIPerf, GuideLLM and common speech call our fields. A key is the end of a field's place.
_OTHER_NAMES = {
    "promptTokens": """input_tokens input_len input_length random_input_len prompt_len prompt_length isl
        synthetic_input_tokens_mean prompt_input_tokens_mean input_tokens_mean mean_input_tokens prompt_tokens_mean""",
    "outputTokens": """max_tokens max_completion_tokens max_new_tokens max_output_tokens completion_tokens output_len
        output_length random_output_len sharegpt_output_len osl output_tokens_mean mean_output_tokens""",
    "promptTokens.stddev": """prompt_tokens_stdev synthetic_input_tokens_stddev prompt_input_tokens_stddev isl_stddev
        stddev_input_tokens""",
    "outputTokens.stddev": "output_tokens_stdev output_tokens_stddev osl_stddev stddev_output_tokens",
    "promptTokens.min": "prompt_tokens_min",
    "promptTokens.max": "prompt_tokens_max",
    "outputTokens.min": "output_tokens_min",
    "outputTokens.max": "output_tokens_max",
    "promptTokens.distribution": "random_range_ratio range_ratio",
    "sharedPrefix.tokens": """prefix_len random_prefix_len prefix_tokens prefix_prompt_length prompt_prefix_length
        shared_system_prompt_length""",
    "sharedPrefix.groups": "prefix_count num_prefixes num_prefix_prompts prefix_prompt_pool_size",
    "conversation.turns": "num_turns conversation_turn_mean session_turns_mean",
    "conversation.thinkTime": "turn_delay conversation_turn_delay_mean",
    "conversation.sessionHeader": "session_id_header affinity",
    "giveUp": "request_cancellation_rate request_cancellation_delay",
    "dataset": "data dataset_name prompts public_dataset custom_dataset_type",
    "dataset.path": "dataset_path input_file file",
    "api": "backend endpoint_type request_type request_format",
    "stream": "streaming",
    "extraBody": """extra_inputs extras sampling_params temperature top_p top_k min_p ignore_eos min_tokens tools
        frequency_penalty presence_penalty repetition_penalty response_format chat_template_kwargs reasoning_effort""",
    "stages.rate": "qps rps request_rate requests_per_second arrival_rate ramp_up_start_rps",
    "stages.rampTo": "ramp ramp_up_end_rps ramp_up_strategy",
    "stages.concurrency": "max_concurrency users num_users vus clients streams num_concurrent_requests",
    "stages.requests": "num_prompts num_requests request_count max_requests total_requests count iterations",
    "stages.duration": "max_seconds benchmark_duration max_duration run_time seconds time",
    "stages.arrivals": "rate_type request_rate_mode arrival_pattern profile",
    "stages.sweep": "rates concurrencies",
    "load.replay": "fixed_schedule",
    "load.warmup": "num_warmups warmup_requests warmup_request_count warmup_duration warmup_percent warmup_seconds",
    "load.timeout": "request_timeout request_timeout_seconds",
    "load.seed": "random_seed",
    "load.workers": "workers_max max_workers processes",
    "targets": "target endpoints servers",
    "targets.url": "base_url api_base endpoint host target address",
    "targets.model": "model_name model_names served_model_name",
    "targets.apiKey": "token key bearer_token",
    "objectives": "slo slos sla goodput thresholds",
    "objectives.percentile": "quantile p percentiles metric_percentiles",
    "objectives.max": "threshold limit value max_ms target",
    "maxErrorRate": "max_errors error_budget",
}
_NOT_NEEDED = dict.fromkeys(("tokenizer", "processor"), "remove it, as the server counts the tokens")
_OTHER_VALUES = {
    **{str(key): " ".join(latency.other_names) for key, latency in LATENCIES.items()},
    "Chat": "openai_chat chat_completions /v1/chat/completions",
    "Completions": "openai text_completions /v1/completions",
    "Responses": "openai_responses /v1/responses",
    "Messages": "anthropic anthropic_messages /v1/messages",
}


def _normalized(name: object) -> str:
    """The same for inputLen, input_len and --input-len."""
    return re.sub("[^a-z0-9]", "", str(name)[:100].lower())


def _our_names(word: object, other_names: dict[str, str]) -> list[str]:
    """Our names for what others call by this word."""
    return [ours for ours, theirs in other_names.items() if _normalized(word) in map(_normalized, theirs.split())]


def suggest(word: object, choices: Iterable[str]) -> str:
    """Asks whether one of the choices was meant. Empty if none is close to the word."""
    by_normalized = {_normalized(choice): choice for choice in choices}
    for name in _our_names(word, _OTHER_VALUES):
        if choice := by_normalized.get(_normalized(name)):
            return f"did you mean {choice}?"
    similar = difflib.get_close_matches(_normalized(word), by_normalized, n=1, cutoff=0.7)
    return f"did you mean {by_normalized[similar[0]]}?" if similar else ""


def _models(annotation: Any, in_list: bool = False) -> Iterator[tuple[type[Model], bool]]:
    """Each model in a field's type, and whether the field holds a list of it."""
    if isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation, in_list
    for part in get_args(annotation):
        yield from _models(part, in_list or get_origin(annotation) is list)


@cache
def _places(model: type[Model]) -> list[Place]:
    """The place of every field in the model, at any depth."""
    places: list[Place] = []
    for name, field in model.model_fields.items():
        alias = field.alias or to_camel(name)
        places.append((alias,))
        for inner, in_list in _models(field.annotation):
            places += [(f"{alias}[]" if in_list else alias, *place) for place in _places(inner)]
    return places


def _without_brackets(place: Place) -> Place:
    return tuple(step.removesuffix("[]") for step in place)


def fields_at(root: type[Model], mapping: Place) -> list[str]:
    """The names that a mapping accepts."""
    return [place[-1] for place in _places(root) if _without_brackets(place[:-1]) == mapping]


def _suggest_place(places: list[Place], mapping: Place) -> str:
    """Suggests a field of the mapping itself, or else the place nearest to the root and that nearest to the mapping."""
    for place in places:
        if _without_brackets(place[:-1]) == mapping:
            return f"did you mean {place[-1]}?"

    def shared_steps(place: Place) -> int:
        return max(n for n in range(len(mapping) + 1) if _without_brackets(place)[:n] == mapping[:n])

    shortest = ".".join(min(places, key=lambda place: (len(place), -shared_steps(place))))
    nearest = ".".join(max(places, key=lambda place: (shared_steps(place), -len(place))))
    return f"did you mean {shortest}?" if shortest == nearest else f"did you mean {shortest} or {nearest}?"


def _ends_with(place: Place, dotted_names: str) -> bool:
    ending = tuple(dotted_names.split("."))
    return _without_brackets(place)[-len(ending) :] == ending


def advice_for_unknown_field(root: type[Model], mapping: Place, name: object) -> str:
    """`mapping` leads from the root to where the name was written."""
    our_names = _our_names(name, _OTHER_NAMES)
    same_name = [place for place in _places(root) if _normalized(place[-1]) == _normalized(name)]
    same_meaning = [place for place in _places(root) if any(_ends_with(place, ours) for ours in our_names)]
    if same_name or same_meaning:
        advice = _suggest_place(same_name + same_meaning, mapping)
        return f"{advice} Its fields are added to each request" if our_names == ["extraBody"] else advice
    fields = fields_at(root, mapping)
    return _NOT_NEEDED.get(_normalized(name)) or suggest(name, fields) or f"write one of {', '.join(fields)}"
