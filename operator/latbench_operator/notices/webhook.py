"""Posts one message to a channel's webhook. Its URL is a secret, so no error quotes the URL or a library's text."""

import asyncio
import re
import ssl
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from latbench import __version__
from latbench_operator.settings import Channel, NoticeSettings

TIMEOUT_S = 10
MAX_RETRY_AFTER_S = 3600
_REFUSALS_OF_ONE_MESSAGE = (400, 413, 422)
_CONNECTION = "check the network policies and notices.proxy"
_EXPLANATIONS: list[tuple[type[Exception], str]] = [
    (TimeoutError, f"the webhook did not answer within {TIMEOUT_S} s; {_CONNECTION}"),
    (aiohttp.ClientSSLError, "TLS with the webhook failed; for a private CA, set notices.caConfigMap"),
    (aiohttp.ClientHttpProxyError, "the proxy refused the connection; check notices.proxy"),
    (aiohttp.ClientConnectorError, f"the webhook's host was not found or not reached; {_CONNECTION}"),
]


class NotDelivered(NamedTuple):
    cause: str
    retry_after_s: float = 0
    is_about_message: bool = False
    """The webhook may still take other messages."""


def retry_after_s(header: str, now: datetime) -> float:
    """The header is a number of seconds or a date. Any other is ignored."""
    try:
        seconds = float(header) if header.isdecimal() else (parsedate_to_datetime(header) - now).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0
    return min(max(seconds, 0), MAX_RETRY_AFTER_S)


async def _refusal(response: aiohttp.ClientResponse, url: str, channel: Channel) -> NotDelivered:
    status, cause = response.status, f"the webhook answered HTTP {response.status}"
    # Slack names the cause in a word, such as channel_is_archived. Any other reply might repeat the URL.
    reply = (await response.content.read(100)).decode(errors="replace").strip()
    if re.fullmatch("[a-z]+(_[a-z]+)+", reply) and reply not in url.lower():
        cause += f" ({reply})"
    if status < 400:
        cause += f", a redirect, which is never followed; put the final URL in {channel.secret}"
    elif status in (401, 403, 404, 405, 410):
        cause += f"; put a working URL in {channel.secret}"
    wait_s = retry_after_s(response.headers.get("Retry-After", ""), datetime.now(UTC))
    return NotDelivered(cause, wait_s, status in _REFUSALS_OF_ONE_MESSAGE)


async def _post(settings: NoticeSettings, channel: Channel, message: dict[str, Any], key: str) -> NotDelivered | None:
    # The kubelet keeps the file up to date, so a changed Secret needs no restart.
    file = Path(settings.folder, "channels", channel.name)
    if not file.exists():
        return NotDelivered(f"{channel.secret} is missing; create it in namespace {settings.namespace}")
    url = file.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"https?://\S+", url):
        return NotDelivered(f"{channel.secret} is no http:// or https:// URL; put only the webhook's URL there")
    tls = ssl.create_default_context()
    if (authority := Path(settings.folder, "ca.crt")).exists():
        tls.load_verify_locations(authority)
    headers = {"User-Agent": f"latbench/{__version__}", "Idempotency-Key": key}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S), cookie_jar=aiohttp.DummyCookieJar()) as session,
        session.post(
            url, json=message, headers=headers, allow_redirects=False, ssl=tls, proxy=settings.proxy or None
        ) as response,
    ):
        return None if 200 <= response.status < 300 else await _refusal(response, url, channel)


def post(settings: NoticeSettings, channel: Channel, message: dict[str, Any], key: str) -> NotDelivered | None:
    """None once the webhook has taken it. `key` is the same in each attempt, so that a receiver can drop repeats."""
    try:
        return asyncio.run(_post(settings, channel, message, key))
    except Exception as error:  # Its text and its traceback may hold the URL.
        other = f"the request failed with {type(error).__name__}; check {channel.secret} and notices.caConfigMap"
        return NotDelivered(next((text for kind, text in _EXPLANATIONS if isinstance(error, kind)), other))
