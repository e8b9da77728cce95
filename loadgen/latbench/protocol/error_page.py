"""Reduces a proxy's HTML error page to the text that a browser would show."""

from html.parser import HTMLParser

MAX_PAGE_CHARACTERS = 16_000
"""Only so much is parsed, since a worker does this for each failed request while it times the others."""


class _Page(HTMLParser):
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


def text_of_page(html: str) -> str:
    page = _Page()
    try:
        page.feed(html[:MAX_PAGE_CHARACTERS])
        page.close()
    except AssertionError:  # how html.parser refuses a malformed declaration
        return html
    # A page's heading usually repeats its title.
    return " ".join(dict.fromkeys(page.lines)) or "an HTML page with no text"
