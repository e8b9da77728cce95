"""Writes a notice as a message for Slack's incoming webhooks, in which only the report's link is markup."""

import html
import re
from typing import Any

from latbench_operator.notices.notice import Notice

MAX_HEADER_CHARACTERS = 150
MAX_TEXT_CHARACTERS = 3000
"""Slack's limit for a block's text. It also keeps the message's own text below the 4,000 at which Slack splits one."""
# What a reader of `text` would turn into a mention or a link: @here, https://host, [words](address) and www.host.
_AUTOMATIC_MARKUP = re.compile(r"(?<=@)|(?<=:)(?=//)|(?<=\])(?=[(\[:])|(?<=www)(?=\.)", re.IGNORECASE)
_ZERO_WIDTH_SPACE = "\u200b"


def _escaped(text: str, limit: int) -> str:
    """The limit is counted in UTF-16, so that it holds however Slack counts a character."""
    units = html.escape(text, quote=False).encode("utf-16-le", errors="replace")
    if len(units) <= 2 * limit:
        return units.decode("utf-16-le")
    start = units[: 2 * (limit - 1)].decode("utf-16-le", errors="ignore")
    return re.sub("&[a-z]*$", "", start) + "…"


def _plain_text(text: str, limit: int = MAX_TEXT_CHARACTERS) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, limit), "emoji": False}


def slack_message(notice: Notice) -> dict[str, Any]:
    """Slack shows the blocks. `text` is for its push notifications, and for receivers that know no blocks."""
    findings = [finding for finding in notice.findings if finding.strip()]
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain_text(notice.title, MAX_HEADER_CHARACTERS)}]
    blocks += [{"type": "section", "text": _plain_text(finding)} for finding in findings]
    prose = "\n".join([notice.title, *findings, *notice.details])
    text = _escaped(_AUTOMATIC_MARKUP.sub(_ZERO_WIDTH_SPACE, prose), MAX_TEXT_CHARACTERS)
    if notice.report_url:
        link = f"<{html.escape(notice.report_url, quote=False)}|Open the report>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
        text += f"\n{link}"
    blocks += [{"type": "context", "elements": [_plain_text(detail)]} for detail in notice.details]
    return {"text": text, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}
