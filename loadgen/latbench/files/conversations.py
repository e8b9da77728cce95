"""Turns one record of a prompt file into a request, whichever format it follows."""

import math
from typing import Any

from latbench.errors import BadInput
from latbench.files.responses import as_chat
from latbench.files.rows import BYTES_PER_TOKEN, Message, Row, Turn
from latbench.files.skips import Unsendable
from latbench.files.source import quote
from latbench.files.tables import count, plain_name
from latbench.spec.size import TOO_DEEP, is_too_deep
from latbench.spec.workload import MOST_TOKENS

# Plain names, in order of preference.
CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "input", "text")
_EXTRA_FIELDS = ("context", "input")
_SYSTEM_FIELDS = ("system", "systemprompt")
_ANSWER_FIELDS = ("completion", "response", "answer", "output")
_LIMIT_FIELDS = ("outputtokens", "maxcompletiontokens", "maxtokens", "maxoutputtokens", "outputlength")
FIELDS = {*CHAT_FIELDS, *PROMPT_FIELDS, *_EXTRA_FIELDS, *_SYSTEM_FIELDS, *_ANSWER_FIELDS, *_LIMIT_FIELDS}
# By the types that pass through. Text, as every cell of a CSV file is, would be refused by the server.
_REQUEST_FIELDS: dict[str, tuple[type, ...]] = {
    "tools": (list,),
    "tool_choice": (dict, str),
    "parallel_tool_calls": (bool,),
    "response_format": (dict,),
    "temperature": (int, float),
    "top_p": (int, float),
}
_OWNED_FIELDS = {"model", "stream", "streamoptions", "n", "bestof", "messages", "prompt", *_LIMIT_FIELDS}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}


def _check_depth(value: Any) -> None:
    if value and is_too_deep(value):
        raise Unsendable(TOO_DEEP)


def _first(names: tuple[str, ...], fields: dict[str, Any], kind: type = object) -> str:
    for name in names:
        if name in fields and isinstance(fields[name], kind):
            return name
    return ""


def _is_empty(content: Any) -> bool:
    return not content or (isinstance(content, str) and content.isspace())


def _message(turn: Any, line: int) -> Message:
    if not isinstance(turn, dict) or not isinstance(role := turn.get("role", turn.get("from")), str):
        raise BadInput(f"line {line}: found the turn {quote(turn)}; write role and content, or from and value")
    content = turn.get("content", turn.get("value"))
    if not isinstance(content, str | None):
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise BadInput(f"line {line}: a turn holds {quote(content)}; write text or a list of content parts")
        _check_depth(content)
    if not (role := _ROLES.get(role.strip().lower())):
        raise Unsendable("a role other than system, user (human), assistant (gpt) or tool")
    if role == "user" and _is_empty(content):
        raise Unsendable("an empty prompt")
    message = {"role": role, "content": content}
    if len(turn) > 2:
        message |= {key: turn[key] for key in ("name", "tool_calls", "tool_call_id") if turn.get(key)}
        _check_depth(message)
    return message


class Records:
    """Converts the records of one file, and notices what the user should be told about them."""

    def __init__(self, conversations: bool) -> None:
        self.conversations = conversations
        self.format = ""
        self.estimated = False
        self.unused: dict[str, None] = {}

    def row(self, record: dict[str, Any], line: int) -> Row:
        fields = {plain_name(key): value for key, value in record.items() if value is not None and value == value}
        fields.pop("", None)  # An unnamed column, such as the index that pandas writes.
        if "body" in fields and fields.keys() & {"url", "customid"}:
            self.format = self.format or "OpenAI batch"
            return self._batch_row(fields["body"], str(fields.get("url", "/completions")), line)
        body = {
            key: record[key]
            for key, kinds in _REQUEST_FIELDS.items()
            if key in record and isinstance(record[key], kinds)
        }
        row = self._row(fields, body, line)
        if fields:
            self._leave_out([key for key in record if key not in body and plain_name(key) in fields])
        return row

    def _leave_out(self, keys: list[str]) -> None:
        if len(self.unused) < 10:
            self.unused |= {key: None for key in keys[:10] if plain_name(key) not in ("id", "")}

    def _batch_row(self, body: Any, url: str, line: int) -> Row:
        if not isinstance(body, dict):
            raise BadInput(f"line {line}: body is {quote(body)}; write the request as an object")
        _check_depth(body)
        if url.rstrip("/").endswith("responses"):
            body, left_out = as_chat(body, line)
            self._leave_out([key for key in left_out if plain_name(key) not in _OWNED_FIELDS])
        elif not url.rstrip("/").endswith("completions"):
            raise Unsendable("an endpoint that generates no text, such as /v1/embeddings")
        owned = {plain_name(key): value for key, value in body.items() if plain_name(key) in _OWNED_FIELDS}
        rest = {key: value for key, value in body.items() if plain_name(key) not in owned and value is not None}
        return self._row({name: value for name, value in owned.items() if value is not None}, rest, line)

    def _row(self, fields: dict[str, Any], body: dict[str, Any], line: int) -> Row:
        """Removes the fields that it uses."""
        form, messages = _take_messages(fields, line)
        self.format = self.format or form
        _check_depth(body)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users:
            raise Unsendable("no user turn")
        answers = [index for index in range(users[0], len(messages)) if messages[index]["role"] == "assistant"]
        end = len(messages)
        while messages[end - 1]["role"] == "assistant":
            end -= 1
        follow_ups = []
        if answers and (form == "ShareGPT" or (self.conversations and end < len(messages))):
            end = answers[0]
            follow_ups = [Turn(messages[at]["content"], self._estimate(messages, at + 1)) for at in users if at > end]
        name = _first(_LIMIT_FIELDS, fields)
        stated = count(fields.pop(name), "the output length", line) if name else None
        if stated is not None and not 1 <= stated <= MOST_TOKENS:
            raise Unsendable(f"an output length outside 1 to {MOST_TOKENS:,} tokens")
        return Row(messages[:end], stated or self._estimate(messages, end), follow_ups, body)

    def _estimate(self, messages: list[Message], index: int) -> int | None:
        """The tokens of the answer at the index, if there is one."""
        if index >= len(messages) or messages[index]["role"] != "assistant":
            return None
        text = messages[index]["content"] or ""
        if isinstance(text, list):
            text = "".join(str(part.get("text", "")) for part in text)
        if isinstance(calls := messages[index].get("tool_calls"), list):
            text += "".join(str(call.get("function", "")) for call in calls if isinstance(call, dict))
        self.estimated |= bool(text)
        return min(math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN), MOST_TOKENS) or None


def _take_text(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    text: str | None = fields.pop(_first(names, fields, str), None)
    return None if _is_empty(text) else text


def _take_messages(fields: dict[str, Any], line: int) -> tuple[str, list[Message]]:
    if not (name := _first(CHAT_FIELDS + PROMPT_FIELDS, fields)):
        raise Unsendable("no field such as prompt, messages or conversations")
    value, system = fields.pop(name), _take_text(fields, _SYSTEM_FIELDS)
    form, turns = "prompts", value
    if isinstance(value, list) and (name in CHAT_FIELDS or (value and isinstance(value[0], dict))):
        form = "ShareGPT" if name.startswith("conversation") else "messages"
    elif name in CHAT_FIELDS:
        raise BadInput(f"line {line}: {name} is {quote(value)}; write a list of turns, in a JSON or JSONL file")
    elif isinstance(value, list):
        if len(value) != 1 or not isinstance(value[0], str):
            raise Unsendable("token ids or several prompts in one row")
        turns = [{"role": "user", "content": value[0]}]
    elif isinstance(value, str):
        extra = None if name in ("prompt", "text") else _take_text(fields, _EXTRA_FIELDS)
        turns = [{"role": "user", "content": f"{value}\n\n{extra}" if extra else value}]
    else:
        raise BadInput(f"line {line}: {name} is {quote(value)}; write text")
    messages = [_message(turn, line) for turn in turns]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    if answer := _take_text(fields, _ANSWER_FIELDS):
        messages.append({"role": "assistant", "content": answer})
    return form, messages
