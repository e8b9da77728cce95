"""Reads how long a server asks its clients to wait."""

import contextlib
import math
from datetime import UTC
from email.utils import parsedate_to_datetime

RETRY_HEADERS = frozenset((b"retry-after", b"retry-after-ms"))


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
