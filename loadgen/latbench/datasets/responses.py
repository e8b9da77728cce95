"""Rewrites a request to OpenAI's Responses API as a chat request."""

from typing import Any

from latbench.datasets.rows import Message, Unsendable
from latbench.errors import BadInput

_UNCHANGED_FIELDS = ("temperature", "top_p", "parallel_tool_calls", "max_output_tokens")


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Turns {"type": T, ...}, as the Responses API writes it, into chat's {"type": T, T: {...}}."""
    return {"type": flat["type"], flat["type"]: {key: value for key, value in flat.items() if key != "type"}}


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] in ("input_text", "output_text"):
        return {"type": "text", "text": part["text"]}
    if part["type"] == "input_image" and part.get("image_url"):
        return {"type": "image_url", "image_url": {"url": part["image_url"], "detail": part.get("detail", "auto")}}
    raise Unsendable("a file or other content that only the Responses API takes")


def _message(item: dict[str, Any]) -> Message:
    item_type = item.get("type", "message")
    if item_type == "function_call":
        call = {"name": item["name"], "arguments": item["arguments"]}
        return {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": item["call_id"], "type": "function", "function": call}],
        }
    if item_type == "function_call_output":
        return {"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]}
    if item_type != "message":
        raise Unsendable("an input item that only the Responses API takes")
    content = item["content"]
    return {"role": item["role"], "content": content if isinstance(content, str) else list(map(_part, content))}


def _take_chat_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Removes the fields that it uses from `body`."""
    if body.keys() & {"previous_response_id", "conversation", "prompt"}:
        raise Unsendable("it refers to a conversation or prompt that is stored at OpenAI")
    chat = {key: body.pop(key) for key in _UNCHANGED_FIELDS if key in body}
    items = body.pop("input", [])
    messages = []
    if "instructions" in body:
        messages.append({"role": "system", "content": body.pop("instructions")})
    if isinstance(items, str):
        messages.append({"role": "user", "content": items})
    else:
        messages += map(_message, items)
    chat["messages"] = messages
    if tools := body.pop("tools", None):
        if any(tool["type"] != "function" for tool in tools):
            raise Unsendable("a built-in tool of the Responses API")
        chat["tools"] = list(map(_nested, tools))
    if choice := body.pop("tool_choice", None):
        chat["tool_choice"] = choice if isinstance(choice, str) else _nested(choice)
    if text_format := body.pop("text", {}).get("format"):
        chat["response_format"] = _nested(text_format) if text_format["type"] == "json_schema" else text_format
    if effort := body.pop("reasoning", {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def chat_request_of(body: dict[str, Any], line: int) -> tuple[dict[str, Any], list[str]]:
    """The chat request, and the fields that chat does not have."""
    rest = {key: value for key, value in body.items() if value is not None}
    try:
        return _take_chat_fields(rest), list(rest)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "check the types in input, tools and text"
        raise BadInput(f"line {line}: body is not a /v1/responses request: {cause}") from None
