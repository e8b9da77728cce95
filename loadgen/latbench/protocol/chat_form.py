"""Requests and conversations are kept in the form of the chat API. Each other API translates that form."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from latbench.datasets.rows import Content, Message
from latbench.protocol.events import DECODE_ERRORS, Delta, assistant_message

Fields = dict[str, Any]
"""Part of a request's JSON body."""
TRANSLATED = "latbench_translated"


class Reuse(NamedTuple):
    """The parts of a prompt that other requests repeat."""

    system: bool
    prefix_chars: int
    """The start of the first message."""
    whole: bool


def arguments_object(arguments: Any) -> Fields | None:
    """A tool call's arguments. None where the output limit cut them short."""
    try:
        return arguments if isinstance(arguments, dict) else msgspec.json.decode(str(arguments), type=Fields)
    except DECODE_ERRORS:
        return None


def with_whole_arguments(call: Fields) -> Fields:
    """Servers refuse an earlier call whose arguments are no JSON object."""
    return call if arguments_object(call.get("arguments")) is not None else call | {"arguments": "{}"}


def chat_turn(deltas: list[Delta], user_content: Content) -> list[Message]:
    """If the model called tools, the user's text stands in for the result of each call."""
    answer = assistant_message(deltas)
    for call in answer.get("tool_calls", []):
        call["function"] = with_whole_arguments(call["function"])
    tool_results = [
        {"role": "tool", "tool_call_id": call["id"], "content": user_content} for call in answer.get("tool_calls", [])
    ]
    if tool_results:
        return [answer, *tool_results]
    return [answer, {"role": "user", "content": user_content}]


def already_translated(role: str, items: list[Fields]) -> Message:
    """One side of a turn as its API takes it. It is encoded once, though every later turn sends it again."""
    return {"role": role, TRANSLATED: [msgspec.Raw(msgspec.json.encode(item)) for item in items]}


def without_server_calls(deltas: list[Delta]) -> list[Delta]:
    """A tool that the server runs itself needs no result. Its arguments are streamed, and its name is not read."""
    named = {call.index for delta in deltas for call in delta.tool_calls or () if call.id}
    return [delta for delta in deltas if all(call.index in named for call in delta.tool_calls or ())]


def calls_in(message: Message) -> Iterator[tuple[Any, Any, Any]]:
    """The id, name and arguments of each tool call in an assistant's message."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": dict(function)}:
                yield call.get("id"), function.get("name"), function.get("arguments") or ""


def add_nested(body: Fields, outer: str, inner: str, value: Any) -> None:
    """Sets body[outer][inner], unless it is set. All requests share body[outer], so it is copied."""
    given = body.get(outer, {})
    if isinstance(given, dict):
        body[outer] = {inner: value, **given}
