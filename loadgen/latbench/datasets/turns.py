"""Reads a list of turns, as any well-known dataset spells them, into chat messages."""

import json
from typing import Any

from latbench.datasets.rows import Message, Unsendable
from latbench.datasets.source import quote
from latbench.datasets.tables import embedded_json
from latbench.errors import BadInput
from latbench.spec.size import TOO_DEEP, is_too_deep

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("human", "prompter"), "user"),
    "observation": "tool",
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_PASSED_KEYS = ("name", "tool_calls", "tool_call_id", "function_call")
# Where one object holds a question and its answer.
_PAIR_KEYS = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"))


def check_depth(value: Any) -> None:
    if value and is_too_deep(value):
        raise Unsendable(TOO_DEEP)


def is_empty(content: Any) -> bool:
    return not content or (isinstance(content, str) and content.isspace())


def _first_value(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in turn:
            return turn[key]
    return None


def _tool_call(call: Any) -> Any:
    """Hugging Face's chat templates keep the arguments as an object. The API takes them as JSON text."""
    function = call.get("function") if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
        return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], default=str)}}
    return call


def message_of(turn: Any, line: int) -> Message:
    written_role = _first_value(turn, _ROLE_KEYS) if isinstance(turn, dict) else None
    if not isinstance(written_role, str):
        raise BadInput(f"line {line}: found the turn {quote(turn)}; write role and content, or from and value")
    content = _first_value(turn, _CONTENT_KEYS)
    if not isinstance(content, str | None):
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise BadInput(f"line {line}: a turn holds {quote(content)}; write text or a list of content parts")
        check_depth(content)
    role = _ROLES.get(written_role.strip().lower())
    if not role:
        raise Unsendable("a role other than system, user (human), assistant (gpt) or tool")
    if role == "user" and is_empty(content):
        raise Unsendable("an empty prompt")
    passed = {key: turn[key] for key in _PASSED_KEYS if turn.get(key)}
    check_depth(passed)
    calls = embedded_json(passed.get("tool_calls"))
    if isinstance(calls, list):
        check_depth(calls)
        passed["tool_calls"] = [_tool_call(call) for call in calls]
    return {"role": role, "content": content, **passed}


def _has_no_role(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.keys().isdisjoint(_ROLE_KEYS)


def are_user_turns(turns: list[Any]) -> bool:
    """MT-Bench lists texts, and Arena-Hard and AIPerf list objects with a text and no role."""
    return all(isinstance(turn, str) or (_has_no_role(turn) and not _pair_keys(turn)) for turn in turns)


def user_turn(turn: str | dict[str, Any], line: int) -> dict[str, Any]:
    if isinstance(turn, str):
        return {"role": "user", "content": turn}
    if turn.keys().isdisjoint(_CONTENT_KEYS):
        raise BadInput(f"line {line}: found the turn {quote(turn)}; write its text as content or text")
    return {**turn, "role": "user"}


def alternating_turns(texts: list[Any]) -> list[dict[str, Any]]:
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def _pair_keys(turn: Any) -> tuple[str, str] | None:
    if not _has_no_role(turn):
        return None
    return next((keys for keys in _PAIR_KEYS if all(key in turn for key in keys)), None)


def split_pairs(turns: list[Any]) -> list[Any]:
    """Makes two turns of each item that holds a question and its answer."""
    split: list[Any] = []
    for turn in turns:
        if keys := _pair_keys(turn):
            if isinstance(turn.get("system"), str) and turn["system"]:
                split.append({"role": "system", "content": turn["system"]})
            split += alternating_turns([turn[key] for key in keys])
        elif isinstance(turn, list) and len(turn) == 2:
            split += alternating_turns(turn)
        else:
            split.append(turn)
    return split
