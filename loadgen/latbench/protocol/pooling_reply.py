"""Times and checks one reply of the Embeddings or the Rerank API."""

from time import time_ns

from latbench.protocol.apis import Api, Fields
from latbench.protocol.counting import TokenCount
from latbench.protocol.events import DECODE_ERRORS, MAX_COUNT, Usage
from latbench.protocol.pooling import BadOutputs
from latbench.protocol.reply import Reply
from latbench.reasons import ErrorKind

_TOKENS_PER_INPUT = 32
"""An input may add as many bytes to the reply as this many tokens may. That is room for 8,192 dimensions as text."""
_LARGE_READ_BYTES = 32 << 10
_QUOTED_BYTES = 160


class PoolingReply(Reply):
    """It has no tokens. Its one time is that of its last byte."""

    __slots__ = ("_fields", "_first_large_read_ns", "_inputs", "_large_read_ns")

    def __init__(self, api: Api, inputs: int, fields: Fields) -> None:
        super().__init__(False, inputs * _TOKENS_PER_INPUT, api=api)
        self._inputs, self._fields = inputs, fields
        self._first_large_read_ns = self._large_read_ns = 0
        """The second is when the latest read was made, if it was large."""

    def feed(self, data: bytes, now_ns: int) -> None:
        """A packet that came after a large read may have been waiting for the room that the read made.

        So its gap from the packet before is uncertain, for as long as much data lay unread.
        """
        if self._large_read_ns and now_ns > self._first_large_read_ns:
            self.setup_uncertainty_ns += max(0, min(now_ns, self._large_read_ns) - self.now_ns)
        self._large_read_ns = time_ns() if len(data) >= _LARGE_READ_BYTES else 0
        self._first_large_read_ns = self._first_large_read_ns or self._large_read_ns
        super().feed(data, now_ns)

    @property
    def output_tokens(self) -> int:
        return 0

    def count(self) -> TokenCount:
        return TokenCount(0)

    def _read_whole(self, body: bytes) -> None:
        assert self.api.check_outputs
        try:
            tokens, reply_id = self.api.check_outputs(body, self._inputs, self._fields)
        except (BadOutputs, *DECODE_ERRORS) as error:
            quoted = body[:_QUOTED_BYTES].decode(errors="replace")
            self.error = ErrorKind.BAD_REPLY, f"{error}; the reply begins {quoted}"
            return
        self.usage = Usage(prompt_tokens=min(tokens, MAX_COUNT)) if tokens > 0 else None
        self.id = (reply_id or "")[:256]
        self.times.append(self.now_ns)
        self.finish_reason = "complete"

    def _finish(self, disconnected: bool) -> None:
        if disconnected and not self.times and self.status <= 200:
            self.error = ErrorKind.DISCONNECTED, "the connection closed before the whole reply had come"
        elif not self.times:
            self.error = self.error or (ErrorKind.BAD_REPLY, "the reply has no body")
        self.done = True
