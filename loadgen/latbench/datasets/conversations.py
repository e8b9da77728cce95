"""Turns one record of a prompt file into a request, whichever format it follows."""

import math
from functools import lru_cache
from typing import Any

from latbench.datasets.responses import chat_request_of
from latbench.datasets.rows import BYTES_PER_TOKEN, Message, Row, Turn, Unsendable, content_text
from latbench.datasets.source import quote
from latbench.datasets.tables import embedded_json, is_null, plain_name, token_count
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

# Field names as `plain_name` gives them, in order of preference.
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
"""The name of the format that lists only what the user says."""
_MAX_UNUSED_FIELDS_SHOWN = 10
# Fields that are sent as they are, if they have one of these types. The server would refuse a CSV cell's text.
_REQUEST_FIELDS: dict[str, tuple[type, ...]] = {
    "tools": (list,),
    "functions": (list,),
    "tool_choice": (dict, str),
    "parallel_tool_calls": (bool,),
    "response_format": (dict,),
    "temperature": (int, float),
    "top_p": (int, float),
}
# Fields of a recorded request that latbench sets itself.
_MANAGED_FIELDS = {"model", "stream", "streamoptions", "n", "bestof", "messages", "prompt", *_LIMIT_FIELDS}


def is_used_column(column: str) -> bool:
    """Whether any row could make use of a column of this name."""
    return plain_name(column) in FIELDS | _BATCH_FIELDS or column in _REQUEST_FIELDS


@lru_cache(maxsize=16)
def _plain_columns(keys: tuple[str, ...]) -> tuple[str, str | None, list[str]] | None:
    """The prompt's key, any answer's, and the unused ones. None if the record may hold more than that."""
    unused = [key for key in keys if not is_used_column(key)]
    prompts = [key for key in keys if plain_name(key) in PROMPT_FIELDS]
    answers = [key for key in keys if plain_name(key) in _ANSWER_FIELDS][:1]
    if len(prompts) != 1 or 1 + len(answers) + len(unused) != len(keys):
        return None
    return prompts[0], answers[0] if answers else None, unused


def _first_name(names: tuple[str, ...], fields: dict[str, Any], value_type: type = object) -> str:
    """The first of the names whose field has that type, or ""."""
    for name in names:
        if name in fields and isinstance(fields[name], value_type):
            return name
    return ""


class RowConverter:
    """Converts the records of one file, and keeps what the user should be told about them."""

    def __init__(self, conversations: bool) -> None:
        self.conversations = conversations
        self.format = ""
        self.estimated = False
        """Whether any output length was estimated from an answer."""
        self.unused: dict[str, None] = {}
        """The names of the fields that were ignored, in order."""

    def row(self, record: dict[str, Any], line: int) -> Row:
        return self._plain_row(record) or self._any_row(record, line)

    def _plain_row(self, record: dict[str, Any]) -> Row | None:
        """A quicker way to the same row, for a record of one prompt and perhaps its answer."""
        if not (columns := _plain_columns(tuple(record))):
            return None
        prompt_key, answer_key, unused = columns
        prompt, answer = record[prompt_key], record[answer_key] if answer_key else ""
        if not (isinstance(prompt, str) and isinstance(answer, str)) or is_empty(prompt):
            return None
        self.format = self.format or "prompts"
        if unused:
            self.note_unused([key for key in unused if not is_null(record[key])])
        return Row([{"role": "user", "content": prompt}], None if is_empty(answer) else self._tokens_in(answer))

    def _any_row(self, record: dict[str, Any], line: int) -> Row:
        nested = record.get("input")
        if isinstance(nested, dict) and "messages" in nested:
            record = nested  # OpenAI's preference fine-tuning files nest the request.
        fields = {plain_name(key): value for key, value in record.items() if not is_null(value)}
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
            self.note_unused([key for key in record if key not in body and plain_name(key) in fields])
        return row

    def note_unused(self, keys: list[str]) -> None:
        if len(self.unused) < _MAX_UNUSED_FIELDS_SHOWN:
            self.unused |= {key: None for key in keys[:_MAX_UNUSED_FIELDS_SHOWN] if plain_name(key) not in ("id", "")}

    def _batch_row(self, body: Any, url: str, line: int) -> Row:
        if not isinstance(body, dict):
            raise BadInput(f"line {line}: body is {quote(body)}; write the request as an object")
        check_depth(body)
        if url.rstrip("/").endswith("responses"):
            body, left_out = chat_request_of(body, line)
            self.note_unused([key for key in left_out if plain_name(key) not in _MANAGED_FIELDS])
        elif not url.rstrip("/").endswith("completions"):
            raise Unsendable("an endpoint that generates no text, such as /v1/embeddings")
        managed = {plain_name(key): value for key, value in body.items() if plain_name(key) in _MANAGED_FIELDS}
        rest = {key: value for key, value in body.items() if plain_name(key) not in managed and value is not None}
        return self._row({name: value for name, value in managed.items() if value is not None}, rest, line)

    def _row(self, fields: dict[str, Any], body: dict[str, Any], line: int) -> Row:
        """Removes the fields that it uses from `fields`."""
        row_format, turns = _take_turns(fields, line)
        messages = [message_of(turn, line) for turn in turns]
        self.format = self.format or row_format
        check_depth(body)
        user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not user_indices:
            raise Unsendable("no user turn")
        stated_tokens = _take_output_tokens(fields, line)
        if row_format == _USER_TURNS:
            first, *follow_ups = [
                Turn(messages[index]["content"], _own_output_tokens(turns[index], line) or stated_tokens)
                for index in user_indices
            ]
            end = user_indices[0] + 1
            return Row(messages[:end], first.output_tokens or self._estimated_tokens(messages, end), follow_ups, body)

        # The first request ends before the answers at the row's end, or before the first one if all turns are played.
        end = len(messages)
        while messages[end - 1]["role"] == "assistant":
            end -= 1
        plays_all_turns = row_format == "ShareGPT" or (self.conversations and end < len(messages))
        answer_indices = [
            index for index in range(user_indices[0], len(messages)) if messages[index]["role"] == "assistant"
        ]
        follow_ups = []
        if answer_indices and plays_all_turns:
            end = answer_indices[0]
            follow_ups = [
                Turn(messages[index]["content"], self._estimated_tokens(messages, index + 1))
                for index in user_indices
                if index > end
            ]
        return Row(messages[:end], stated_tokens or self._estimated_tokens(messages, end), follow_ups, body)

    def _estimated_tokens(self, messages: list[Message], index: int) -> int | None:
        """The tokens of the answer at the index, if there is one."""
        if index >= len(messages) or messages[index]["role"] != "assistant":
            return None
        text = content_text(messages[index]["content"])
        calls = messages[index].get("tool_calls")
        if isinstance(calls, list):
            text += "".join(str(call.get("function", "")) for call in calls if isinstance(call, dict))
        return self._tokens_in(text)

    def _tokens_in(self, text: str) -> int | None:
        self.estimated |= bool(text)
        return min(math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN), MAX_TOKENS) or None


def _take_text(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    text: str | None = fields.pop(_first_name(names, fields, str), None)
    return None if is_empty(text) else text


def _take_output_tokens(fields: dict[str, Any], line: int) -> int | None:
    name = _first_name(_LIMIT_FIELDS, fields)
    stated = token_count(fields.pop(name), "the output length", line) if name else None
    if stated is not None and not 1 <= stated <= MAX_TOKENS:
        raise Unsendable(f"an output length outside 1 to {MAX_TOKENS:,} tokens")
    return stated


def _own_output_tokens(turn: dict[str, Any], line: int) -> int | None:
    return _take_output_tokens({plain_name(key): value for key, value in turn.items()}, line)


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
    row_format = "ShareGPT" if name.startswith("conversation") or name == "items" else "messages"
    return row_format, split_pairs(turns)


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
    name = _first_name(CHAT_FIELDS + PROMPT_FIELDS, fields) or _first_other_name(fields)
    if not name:
        raise Unsendable("no field such as prompt, messages, conversations or turns")
    value, system = fields.pop(name), _take_text(fields, _SYSTEM_FIELDS)
    if name in CHAT_FIELDS + _OTHER_CHAT_FIELDS:
        row_format, turns = _listed_turns(name, embedded_json(value), line)
    else:
        row_format, turns = _prompt_turns(name, value, fields, line)
    if system:
        turns = [{"role": "system", "content": system}, *turns]
    if row_format != _USER_TURNS and (answer := _take_text(fields, _ANSWER_FIELDS)):
        turns = [*turns, {"role": "assistant", "content": answer}]
    return row_format, turns


def _first_other_name(fields: dict[str, Any]) -> str:
    for name in _OTHER_CHAT_FIELDS:
        if isinstance(embedded_json(fields.get(name)), list):
            return name
    return _first_name(_OTHER_PROMPT_FIELDS, fields) or _first_name(("turns",), fields, str)
