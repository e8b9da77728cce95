"""Reads what an error reply says: its message, and how long the client should wait."""

import contextlib
import math
from datetime import UTC
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser

from latbench.protocol.events import DECODE_ERRORS, decode_openai_event

RETRY_HEADERS = frozenset((b"retry-after", b"retry-after-ms"))
MAX_PAGE_CHARACTERS = 16_000
"""Only so much is parsed, since a worker does this for each failed request while it times the others."""


class _PageParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._in_code = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._in_code = tag in ("script", "style")

    def handle_endtag(self, tag: str) -> None:
        self._in_code = False

    def handle_data(self, data: str) -> None:
        if data.strip() and not self._in_code:
            self.lines.append(" ".join(data.split()))


def _text_of_page(html: str) -> str:
    """The text that a browser would show of a proxy's error page."""
    page = _PageParser()
    try:
        page.feed(html[:MAX_PAGE_CHARACTERS])
        page.close()
    except AssertionError:  # how html.parser refuses a malformed declaration
        return html
    # A page's heading usually repeats its title.
    return " ".join(dict.fromkeys(page.lines)) or "an HTML page with no text"


def error_message_in(body: bytes | bytearray) -> str:
    """The message in a body of JSON, HTML or plain text."""
    text = body.decode(errors="replace").strip()
    if text.startswith("<"):
        return _text_of_page(text)
    try:
        return decode_openai_event(body).error_message or text
    except DECODE_ERRORS:
        return text


def retry_after_s(headers: dict[bytes, bytes], now_s: float) -> float | None:
    """From `retry-after-ms`, or else from `Retry-After` in seconds or as a date. None if neither can be read."""
    for name, units_per_s in ((b"retry-after-ms", 1000), (b"retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            wait_s = float(headers[name]) / units_per_s
            if 0 <= wait_s < math.inf:
                return wait_s
    try:
        date = parsedate_to_datetime(headers[b"retry-after"].decode())
    except (KeyError, ValueError, OverflowError):
        return None
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now_s)
