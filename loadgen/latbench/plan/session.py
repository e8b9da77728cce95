"""What a worker keeps of a conversation while it runs: its times, its id and its cookies."""

import math
from dataclasses import dataclass, field

from latbench.datasets.rows import Message
from latbench.datasets.steps import Step

_MAX_COOKIES = 16
_MAX_COOKIE_BYTES = 4096


def id_header(name: str, number: int) -> bytes:
    """The header line that carries a session's id, or nothing if no header is named."""
    return f"{name}: {number:016x}\r\n".encode() if name else b""


@dataclass(slots=True, eq=False)
class Session:
    """Its clock runs only while a reply or a planned pause does, so a request that leaves late adds nothing to it."""

    id_header: bytes
    """The header line with its id, or nothing."""
    first_messages: list[Message]
    first_tokens: int
    steps: list[Step] = field(default_factory=list)
    """Those of the recorded session that it replays, if any."""
    first_step: int = 0
    """Where they start in the file."""
    waiting_for: dict[int, list[int]] = field(default_factory=dict)
    """The steps that wait for each step."""
    open_requests: int = 1
    """How many of its requests are planned or in flight."""
    failed: bool = False
    spans_s: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The start and end of each turn that has ended, on its own clock."""
    uncertainty_ns: int = 0
    """How much of its times may be due to late reads."""
    _cookies: dict[bytes, bytes] = field(default_factory=dict)

    def keep_cookies(self, set_cookie_values: list[bytes]) -> None:
        """Attributes such as Path and Expires are ignored, since a session goes to one URL."""
        for set_cookie in set_cookie_values:
            name, _, value = set_cookie.partition(b";")[0].strip().partition(b"=")
            has_room = name in self._cookies or len(self._cookies) < _MAX_COOKIES
            if not value:
                self._cookies.pop(name, None)
            elif has_room and len(name) + len(value) <= _MAX_COOKIE_BYTES:
                self._cookies[name] = value

    @property
    def header_lines(self) -> bytes:
        if not self._cookies:
            return self.id_header
        return b"%bcookie: %b\r\n" % (self.id_header, b"; ".join(map(b"=".join, self._cookies.items())))

    def times_s(self) -> tuple[float, float]:
        """Its total time, and the time for which at least one request was in flight. NaN if a request failed."""
        if self.failed:
            return math.nan, math.nan
        waited_s = until_s = 0.0
        for start_s, end_s in sorted(self.spans_s.values()):
            waited_s += max(end_s - max(start_s, until_s), 0)
            until_s = max(until_s, end_s)
        return until_s, waited_s
