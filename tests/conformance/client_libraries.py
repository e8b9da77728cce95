"""Runs in an environment with the providers' client libraries. Reads a check's arguments as JSON on standard input."""

import json
import sys

import anthropic
import openai
from anthropic.types import MessageCreateParams
from openai.types.responses import ResponseCreateParams
from pydantic import TypeAdapter

QUESTION = [{"role": "user", "content": "word " * 100}]
SCHEMA = {"type": "object"}


def _responses(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True).responses


def _messages(url, key):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True).messages


def _error_of(call):
    try:
        call()
    except (openai.APIStatusError, anthropic.APIStatusError) as error:
        return type(error).__name__


def read_responses(url, key):
    client, found = _responses(url, key), []
    asked = {"model": "simulated", "input": QUESTION, "max_output_tokens": 12}
    tools = {"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}], "tool_choice": "required"}
    for fields in (asked, asked | tools):
        with client.stream(**fields) as stream:
            *_, last = stream
        for response in (last.response, client.create(**fields)):
            found.append([[item.type for item in response.output], response.usage.output_tokens])
    stored = client.create(**asked, previous_response_id=last.response.id)
    assert stored.usage.input_tokens > 2 * 100 and stored.usage.input_tokens_details.cached_tokens
    lost = _error_of(lambda: client.create(**asked, previous_response_id="resp_none"))
    return [*found, lost, _error_of(lambda: _responses(url, "wrong").create(**asked))]


def read_messages(url, key):
    client, found = _messages(url, key), []
    asked = {"model": "simulated", "messages": QUESTION, "max_tokens": 12}
    tools = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    for fields in (asked, asked | tools):
        with client.stream(**fields) as stream:
            streamed = stream.get_final_message()
        for message in (streamed, client.create(**fields)):
            found.append([[block.type for block in message.content], message.usage.output_tokens])
    assert streamed.content[1].input["text"] and message.usage.cache_read_input_tokens
    lost = _error_of(lambda: client.create(**asked | {"model": "none"}))
    return [*found, lost, _error_of(lambda: _messages(url, "wrong").create(**asked))]


def _consumed(value):
    """Pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {key: _consumed(inner) for key, inner in value.items()}
    return [_consumed(inner) for inner in value] if hasattr(value, "__iter__") and not isinstance(value, str) else value


def known_parts(api, bodies):
    """Each body with only the fields that the library's types have. Raises if one has the wrong form."""
    adapter = TypeAdapter(ResponseCreateParams if api == "Responses" else MessageCreateParams)
    return [_consumed(adapter.validate_python(body)) for body in bodies]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
