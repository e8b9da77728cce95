"""Turns one record of a prompt file into a request, whichever format it follows."""

import math
from typing import Any

from latbench.datasets.responses import as_chat
from latbench.datasets.rows import BYTES_PER_TOKEN, Message, Row, Turn
from latbench.datasets.skips import Unsendable
from latbench.datasets.source import quote
from latbench.datasets.tables import count, embedded_json, plain_name
from latbench.datasets.turns import (
    alternating_turns,
    are_user_turns,
    check_depth,
    is_empty,
    message_of,
    split_pairs,
    user_turn,
)
from latbench.errors import BadInput
from latbench.spec.workload import MAX_TOKENS

# Plain names, in order of preference.
CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "input", "text")
# Other files use these names for other things, so they count only in a row that has none of those above.
_OTHER_CHAT_FIELDS = ("turns", "conversationa", "items", "data")
_OTHER_PROMPT_FIELDS = ("problem", "inputs", "textinput", "texts", "content")
REQUEST_TEXT_FIELDS = (*CHAT_FIELDS, *PROMPT_FIELDS, *_OTHER_CHAT_FIELDS, *_OTHER_PROMPT_FIELDS)
_EXTRA_FIELDS = ("context", "input")
_SYSTEM_FIELDS = ("system", "systemprompt")
_ANSWER_FIELDS = ("completion", "response", "answer", "output", "canonicalsolution", "solution", "targets")
_LIMIT_FIELDS = (
    "outputtokens",
    "maxcompletiontokens",
    "maxtokens",
    "maxoutputtokens",
    "outputlength",
    "outputtokenscount",
    "completiontokenscount",
)
FIELDS = {*REQUEST_TEXT_FIELDS, *_EXTRA_FIELDS, *_SYSTEM_FIELDS, *_ANSWER_FIELDS, *_LIMIT_FIELDS, "history"}
_BATCH_FIELDS = {"body", "url", "customid"}
_USER_TURNS = "turns"
# By the types that pass through. Text, as every cell of a CSV file is, would be refused by the server.
_REQUEST_FIELDS: dict[str, tuple[type, ...]] = {
    "tools": (list,),
    "functions": (list,),
    "tool_choice": (dict, str),
    "parallel_tool_calls": (bool,),
    "response_format": (dict,),
    "temperature": (int, float),
    "top_p": (int, float),
}
_OWNED_FIELDS = {"model", "stream", "streamoptions", "n", "bestof", "messages", "prompt", *_LIMIT_FIELDS}


def is_read(column: str) -> bool:
    """Whether any row could make use of a column of this name."""
    return plain_name(column) in FIELDS | _BATCH_FIELDS or column in _REQUEST_FIELDS


def _first(names: tuple[str, ...], fields: dict[str, Any], kind: type = object) -> str:
    for name in names:
        if name in fields and isinstance(fields[name], kind):
            return name
    return ""


class Records:
    """Converts the records of one file, and notices what the user should be told about them."""

    def __init__(self, conversations: bool) -> None:
        self.conversations = conversations
        self.format = ""
        self.estimated = False
        self.unused: dict[str, None] = {}

    def row(self, record: dict[str, Any], line: int) -> Row:
        if isinstance(preference := record.get("input"), dict) and "messages" in preference:
            record = preference  # OpenAI's preference fine-tuning files nest the request.
        fields = {plain_name(key): value for key, value in record.items() if value is not None and value == value}
        fields.pop("", None)  # An unnamed column, such as the index that pandas writes.
        if "body" in fields and fields.keys() & {"url", "customid"}:
            self.format = self.format or "OpenAI batch"
            return self._batch_row(embedded_json(fields["body"]), str(fields.get("url", "/completions")), line)
        given = {key: embedded_json(record[key]) for key in _REQUEST_FIELDS if key in record}
        body: dict[str, Any] = {
            key: value for key, value in given.items() if isinstance(value, _REQUEST_FIELDS[key]) and value != ""
        }
        if isinstance(record.get("tools"), str) and "tools" in body:
            body["tools"] = [_as_tool(tool) for tool in body["tools"]]
        if body.get("tools") == []:
            del body["tools"]  # Rows without tools have this, and servers refuse it.
        row = self._row(fields, body, line)
        if fields:
            self.leave_out([key for key in record if key not in body and plain_name(key) in fields])
        return row

    def leave_out(self, keys: list[str]) -> None:
        if len(self.unused) < 10:
            self.unused |= {key: None for key in keys[:10] if plain_name(key) not in ("id", "")}

    def _batch_row(self, body: Any, url: str, line: int) -> Row:
        if not isinstance(body, dict):
            raise BadInput(f"line {line}: body is {quote(body)}; write the request as an object")
        check_depth(body)
        if url.rstrip("/").endswith("responses"):
            body, left_out = as_chat(body, line)
            self.leave_out([key for key in left_out if plain_name(key) not in _OWNED_FIELDS])
        elif not url.rstrip("/").endswith("completions"):
            raise Unsendable("an endpoint that generates no text, such as /v1/embeddings")
        owned = {plain_name(key): value for key, value in body.items() if plain_name(key) in _OWNED_FIELDS}
        rest = {key: value for key, value in body.items() if plain_name(key) not in owned and value is not None}
        return self._row({name: value for name, value in owned.items() if value is not None}, rest, line)

    def _row(self, fields: dict[str, Any], body: dict[str, Any], line: int) -> Row:
        """Removes the fields that it uses."""
        form, turns = _take_turns(fields, line)
        messages = [message_of(turn, line) for turn in turns]
        self.format = self.format or form
        check_depth(body)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users:
            raise Unsendable("no user turn")
        answers = [index for index in range(users[0], len(messages)) if messages[index]["role"] == "assistant"]
        end = len(messages)
        while messages[end - 1]["role"] == "assistant":
            end -= 1
        follow_ups = []
        stated = _take_output_tokens(fields, line)
        if form == _USER_TURNS:
            end = users[0] + 1
            lengths = [
                _take_output_tokens({plain_name(key): turns[at][key] for key in turns[at]}, line) for at in users
            ]
            follow_ups = [
                Turn(messages[at]["content"], length or stated) for at, length in zip(users, lengths, strict=True)
            ][1:]
            stated = lengths[0] or stated
        elif answers and (form == "ShareGPT" or (self.conversations and end < len(messages))):
            end = answers[0]
            follow_ups = [Turn(messages[at]["content"], self._estimate(messages, at + 1)) for at in users if at > end]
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
        return min(math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN), MAX_TOKENS) or None


def _take_text(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    text: str | None = fields.pop(_first(names, fields, str), None)
    return None if is_empty(text) else text


def _take_output_tokens(fields: dict[str, Any], line: int) -> int | None:
    name = _first(_LIMIT_FIELDS, fields)
    stated = count(fields.pop(name), "the output length", line) if name else None
    if stated is not None and not 1 <= stated <= MAX_TOKENS:
        raise Unsendable(f"an output length outside 1 to {MAX_TOKENS:,} tokens")
    return stated


def _as_tool(tool: Any) -> Any:
    """LLaMA-Factory's files list bare functions."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "type" not in tool else tool


def _listed_turns(name: str, turns: Any, line: int) -> tuple[str, list[Any]]:
    if not isinstance(turns, list):
        raise BadInput(f"line {line}: {name} is {quote(turns)}; write a list of turns as JSON")
    if name == "data" and all(isinstance(turn, str) for turn in turns):
        return "ShareGPT", alternating_turns(turns)  # UltraChat
    if name == "turns" and are_user_turns(turns):
        return _USER_TURNS, [user_turn(turn, line) for turn in turns]
    form = "ShareGPT" if name.startswith("conversation") or name == "items" else "messages"
    return form, split_pairs(turns)


def _prompt_turns(name: str, prompt: Any, fields: dict[str, Any], line: int) -> tuple[str, list[Any]]:
    if isinstance(prompt, list):
        if prompt and isinstance(prompt[0], dict):
            return "messages", prompt
        # Hugging Face's copy of MT-Bench lists turns here. In a completions request, a list is several prompts.
        if "promptid" in fields and prompt and are_user_turns(prompt):
            return _USER_TURNS, [user_turn(turn, line) for turn in prompt]
        if len(prompt) != 1 or not isinstance(prompt[0], str):
            raise Unsendable("token ids or several prompts in one row")
        return "prompts", [{"role": "user", "content": prompt[0]}]
    if not isinstance(prompt, str):
        raise BadInput(f"line {line}: {name} is {quote(prompt)}; write text")
    extra = None if name in ("prompt", "text") else _take_text(fields, _EXTRA_FIELDS)
    earlier = []
    history = embedded_json(fields.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        del fields["history"]
        earlier = split_pairs(history)
    return "prompts", [*earlier, {"role": "user", "content": f"{prompt}\n\n{extra}" if extra else prompt}]


def _take_turns(fields: dict[str, Any], line: int) -> tuple[str, list[Any]]:
    """The row's format, and its turns with any system prompt and answer."""
    name = _first(CHAT_FIELDS + PROMPT_FIELDS, fields) or _first_of_other_fields(fields)
    if not name:
        raise Unsendable("no field such as prompt, messages, conversations or turns")
    value, system = fields.pop(name), _take_text(fields, _SYSTEM_FIELDS)
    if name in CHAT_FIELDS + _OTHER_CHAT_FIELDS:
        form, turns = _listed_turns(name, embedded_json(value), line)
    else:
        form, turns = _prompt_turns(name, value, fields, line)
    if system:
        turns = [{"role": "system", "content": system}, *turns]
    if form != _USER_TURNS and (answer := _take_text(fields, _ANSWER_FIELDS)):
        turns = [*turns, {"role": "assistant", "content": answer}]
    return form, turns


def _first_of_other_fields(fields: dict[str, Any]) -> str:
    for name in _OTHER_CHAT_FIELDS:
        if isinstance(embedded_json(fields.get(name)), list):
            return name
    return _first(_OTHER_PROMPT_FIELDS, fields) or _first(("turns",), fields, str)
