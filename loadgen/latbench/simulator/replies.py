"""What the simulated model says, in the shapes of the OpenAI API."""

import time
import uuid
from typing import Any

from msgspec.json import encode

from latbench.simulator.batching import Request
from latbench.simulator.cache import Lease, block_keys
from latbench.simulator.prompts import Body, StreamOptions
from latbench.simulator.settings import Settings

WORDS = (" the", " quick", " brown", " fox", " jumps", " over", " a", " lazy", " dog")
UNBOUNDED_CHAT_TOKENS = 256
DEFAULT_COMPLETION_TOKENS = 16

Json = dict[str, Any]


class Reply:
    """One request's answer. Its text is fixed up front; the engine decides when each token exists."""

    def __init__(self, body: Body, prompt: list[str], chat: bool, settings: Settings, arrived_s: float) -> None:
        asked = body.max_completion_tokens or body.max_tokens or (None if chat else DEFAULT_COMPLETION_TOKENS)
        length = min(asked or UNBOUNDED_CHAT_TOKENS, settings.max_model_len - len(prompt))
        self._chat = chat
        self._is_sglang = settings.engine == "sglang"
        self._options = body.stream_options or StreamOptions()
        self._reasoning_tokens = min(settings.reasoning_tokens, length) if chat else 0
        self._pieces = [WORDS[index % len(WORDS)] for index in range(length)]
        self._tool: str | None = None
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}",
            "object": f"chat.completion{'.chunk' if body.stream else ''}" if chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or settings.models[0],
        }
        self.stop_reason = "stop" if not asked and length == UNBOUNDED_CHAT_TOKENS else "length"
        if chat and body.tools and body.tool_choice == "required" and length > self._reasoning_tokens:
            self._tool, self.stop_reason = body.tools[0].function.name, "stop"
            self._pieces[self._reasoning_tokens] = '{"text":"' + self._pieces[self._reasoning_tokens].strip()
            self._pieces[-1] += '"}'
        keys = block_keys(prompt + "".join(self._pieces).split(), body.cache_salt) if settings.prefix_caching else ()
        self.request = Request(arrived_s, len(prompt), length, Lease(keys))
        self._sent_tokens = 0

    def whole(self) -> Json:
        said = self._say(0, self.request.output_tokens)
        choice = {"message": {"role": "assistant", "content": None, **said}} if self._chat else said
        return {**self._head, "choices": [self._choice(choice, True)], "usage": self._final_usage()}

    def events(self) -> list[bytes]:
        """The server-sent events for the tokens generated since the last call."""
        start, end = self._sent_tokens, self.request.generated_tokens
        self._sent_tokens = end
        events = []
        if self._chat and not start:
            events.append(self._event({"role": "assistant", "content": ""}, 0))
        # In a chat, SGLang gives the finish reason in an event of its own.
        ends_apart = self._is_sglang and self._chat and self.request.finished
        events.append(self._event(self._say(start, end), end, last=self.request.finished and not ends_apart))
        if ends_apart:
            events.append(self._event({"content": None}, end, last=True))
        if self.request.finished:
            if self._options.include_usage:
                events.append(encode({**self._head, "choices": [], "usage": self._final_usage()}))
            events.append(b"[DONE]")
        return [b"data: %b\n\n" % event for event in events]

    def _say(self, start: int, end: int) -> Json:
        answer_start = max(start, min(end, self._reasoning_tokens))
        answer = "".join(self._pieces[answer_start:end])
        if not self._chat:
            return {"text": answer}
        reasoning_key = "reasoning_content" if self._is_sglang else "reasoning"
        said: Json = {reasoning_key: "".join(self._pieces[start:answer_start])} if start < answer_start else {}
        if answer and self._tool is not None:
            call: Json = {"index": 0, "function": {"arguments": answer}}
            if answer_start == self._reasoning_tokens:
                call |= {"id": f"{self._head['id']}-tool", "type": "function"}
                call["function"]["name"] = self._tool
            said |= {"content": None, "tool_calls": [call]}
        elif answer:
            said["content"] = answer
        return said

    def _event(self, said: Json, tokens: int, last: bool = False) -> bytes:
        choice = self._choice({"delta": said} if self._chat else said, last)
        event: Json = {**self._head, "choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            event["usage"] = self._usage(tokens)
        return encode(event)

    def _choice(self, content: Json, last: bool) -> Json:
        reason = self.stop_reason if self._tool is None else "tool_calls"
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason if last else None}

    def _usage(self, tokens: int) -> Json:
        prompt_tokens = self.request.prompt_tokens
        return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens + tokens, "completion_tokens": tokens}

    def _final_usage(self) -> Json:
        details = None if self._is_sglang else {"cached_tokens": self.request.cached_tokens}
        return {**self._usage(self.request.output_tokens), "prompt_tokens_details": details}
