"""What the simulated model says, in the shapes of the Responses and Messages APIs."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

from msgspec.json import decode, encode

from latbench.simulator.replies import Json, Reply

_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}


class _Block(NamedTuple):
    """A run of tokens of one kind."""

    kind: Literal["reasoning", "text", "tool"]
    position: int
    start: int
    end: int


class _BlockReply(Reply, ABC):
    """Both APIs open the reply, then open, fill and close one block after another, and then close the reply."""

    @cached_property
    def key(self) -> str:
        return uuid.uuid4().hex[:16]

    @property
    def answer(self) -> str:
        return "".join(self._pieces[self._reasoning_tokens :])

    @cached_property
    def _blocks(self) -> list[_Block]:
        thought, length = self._reasoning_tokens, len(self._pieces)
        blocks = [_Block("reasoning", 0, 0, thought)] if thought else []
        if length > thought:
            blocks.append(_Block("text" if self._tool is None else "tool", len(blocks), thought, length))
        return blocks

    def _text(self, block: _Block) -> str:
        return "".join(self._pieces[block.start : block.end])

    def events(self) -> list[bytes]:
        return [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), self._encode(event)) for event in self._events()]

    def _encode(self, event: Json) -> bytes:
        return encode(event)

    def _events(self) -> Iterator[Json]:
        start, end = self._sent_tokens, self.request.generated_tokens
        self._sent_tokens = end
        if not start:
            yield from self._opening()
        for block in self._blocks:
            first, last = max(start, block.start), min(end, block.end)
            if first >= last:
                continue
            if first == block.start:
                yield from self._block_opening(block)
            # A call's first token is the event that names the tool. Its text follows with the next token's.
            if block.kind == "tool" and first <= block.start + 1:
                first = last if last == block.start + 1 < block.end else block.start
            if first < last:
                yield self._delta(block, "".join(self._pieces[first:last]))
            if last == block.end:
                yield from self._block_closing(block)
        if self.request.finished:
            yield from self._closing()

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...
    @abstractmethod
    def _block_opening(self, block: _Block) -> Iterator[Json]: ...
    @abstractmethod
    def _delta(self, block: _Block, text: str) -> Json: ...
    @abstractmethod
    def _block_closing(self, block: _Block) -> Iterator[Json]: ...
    @abstractmethod
    def _closing(self) -> Iterator[Json]: ...


class ResponsesReply(_BlockReply):
    _EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "tool": "function_call_arguments"}

    @property
    def response_id(self) -> str:
        return f"resp_{self.key}"

    @cached_property
    def _sequence(self) -> Iterator[int]:
        return count()

    def _encode(self, event: Json) -> bytes:
        return encode(event | {"sequence_number": next(self._sequence)})

    def whole(self) -> Json:
        request, is_cut = self.request, self.stop_reason == "length"
        usage = {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": request.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": request.prompt_tokens + request.output_tokens,
        }
        return self._response() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._text(block)) for block in self._blocks],
            "usage": usage,
        }

    def _response(self) -> Json:
        head = {"id": self.response_id, "object": "response", "created_at": self._head["created"]}
        tools = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return {**head, "model": self._head["model"], "status": "in_progress", "output": [], **tools}

    def _part(self, block: _Block, text: str) -> Json:
        part = {"type": self._EVENT_NAMES[block.kind], "text": text}
        return part | {"annotations": []} if block.kind == "text" else part

    def _item(self, block: _Block, text: str) -> Json:
        item = {"id": f"{block.kind}_{self.key}", "status": "completed" if text else "in_progress"}
        if block.kind == "tool":
            return item | {
                "type": "function_call",
                "call_id": f"call_{self.key}",
                "name": self._tool,
                "arguments": text,
            }
        content = [self._part(block, text)] if text else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _about(self, block: _Block, name: str, **fields: object) -> Json:
        event = {"type": f"response.{name}", "item_id": f"{block.kind}_{self.key}", "output_index": block.position}
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return event | fields if block.kind == "tool" else event | {"content_index": 0} | fields

    def _opening(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response()}
        yield {"type": "response.in_progress", "response": self._response()}

    def _block_opening(self, block: _Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.position, "item": self._item(block, "")}
        if block.kind != "tool":
            yield self._about(block, "content_part.added", part=self._part(block, ""))

    def _delta(self, block: _Block, text: str) -> Json:
        return self._about(block, f"{self._EVENT_NAMES[block.kind]}.delta", delta=text)

    def _block_closing(self, block: _Block) -> Iterator[Json]:
        text, name = self._text(block), f"{self._EVENT_NAMES[block.kind]}.done"
        if block.kind == "tool":
            yield self._about(block, name, arguments=text) | {"name": self._tool}
        else:
            yield self._about(block, name, text=text)
            yield self._about(block, "content_part.done", part=self._part(block, text))
        yield {"type": "response.output_item.done", "output_index": block.position, "item": self._item(block, text)}

    def _closing(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}


class MessagesReply(_BlockReply):
    def whole(self) -> Json:
        content = [self._content(block, self._text(block)) for block in self._blocks]
        return self._message(self.request.output_tokens) | {"content": content} | self._stop()

    def _message(self, output_tokens: int) -> Json:
        cached = self.request.cached_tokens
        usage = {
            "input_tokens": self.request.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
        }
        head = {"id": f"msg_{self.key}", "type": "message", "role": "assistant", "model": self._head["model"]}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _stop(self) -> Json:
        reason = "max_tokens" if self.stop_reason == "length" else "end_turn"
        return {"stop_reason": reason if self._tool is None else "tool_use", "stop_sequence": None}

    def _content(self, block: _Block, text: str) -> Json:
        if block.kind == "tool":
            return {"type": "tool_use", "id": f"toolu_{self.key}", "name": self._tool, "input": decode(text or "{}")}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": self.key if text else ""}
        return {"type": "text", "text": text}

    def _opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(0)}

    def _block_opening(self, block: _Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.position, "content_block": self._content(block, "")}

    def _delta(self, block: _Block, text: str) -> Json:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "tool": {"type": "input_json_delta", "partial_json": text},
        }
        return {"type": "content_block_delta", "index": block.position, "delta": deltas[block.kind]}

    def _block_closing(self, block: _Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": self.key}
            yield {"type": "content_block_delta", "index": block.position, "delta": signature}
        yield {"type": "content_block_stop", "index": block.position}

    def _closing(self) -> Iterator[Json]:
        usage = self._message(self.request.output_tokens)["usage"]
        yield {"type": "message_delta", "delta": self._stop(), "usage": usage}
        yield {"type": "message_stop"}


def messages_error(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}
