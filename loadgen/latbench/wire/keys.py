"""Reads a target's keys, and hides them in what the server says: servers echo a refused key in their errors."""

import os
import re
from functools import cache

from latbench.errors import BadInput
from latbench.planning.orders import Route
from latbench.wire.reply import Reply

# Shorter keys are stand-ins such as EMPTY or vllm, and hiding those would mangle what the server says.
_SHORTEST_KEY = 6
_PIECE = 8
_HIDDEN = "[hidden]"
# Escaping for JSON, a URL or HTML, however often, changes all but letters and digits. So only those are compared.
_OTHER = re.compile(r"%(?:25)*[0-9a-f]{2}|\\+u00[0-9a-f]{2}|&(?:amp;)*#?\w{2,6};|[^a-z0-9]", re.IGNORECASE | re.ASCII)


def read_key(variable: str) -> str:
    # A Secret made from a file usually ends in a line feed.
    value = os.environ.get(variable, "").strip()
    if not value:
        raise BadInput(f"the key or header in ${variable} is empty or not set")
    if not (value.isascii() and value.isprintable()):
        raise BadInput(f"the key or header in ${variable} must be one line of ASCII")
    return value


def _letters(text: str) -> str:
    return _OTHER.sub("", text).lower()


@cache
def _pieces(key: str) -> tuple[int, frozenset[str]]:
    letters = _letters(key)
    size = max(min(_PIECE, len(letters)), _SHORTEST_KEY)
    return size, frozenset(letters[at : at + size] for at in range(len(letters) - size + 1))


def hide(key: str, text: str) -> str:
    """Hides the key, and each piece of it, whether it is escaped, wrapped or cut off."""
    size, pieces = _pieces(key)
    letters = _letters(text)
    if starts := [at for at in range(len(letters) - size + 1) if letters[at : at + size] in pieces]:
        blanked = _OTHER.sub(lambda other: " " * len(other[0]), text)
        places = [at for at, char in enumerate(blanked) if char != " "]
        shown, end = [], 0
        for at in starts:
            if places[at] >= end:
                shown += [text[end : places[at]], _HIDDEN]
            end = places[at + size - 1] + 1
        text = "".join(shown) + text[end:]
    return text.replace(key, _HIDDEN) if len(key) >= _SHORTEST_KEY else text


def redact(route: Route, text: str, most: int = 1000) -> str:
    """The start of a server's text, without the route's keys."""
    text = text[: most + _PIECE]
    for key in map(read_key, filter(None, [route.key_variable, *route.header_variables.values()])):
        text = hide(key, text)
        if " " in key:  # a header's value may be a scheme and a key
            text = hide(key.split()[-1], text)
    return text[:most]


def holds_key(route: Route, name: str) -> bool:
    """Fewer characters than a piece has are likelier chance."""
    return len(name) - len(redact(route, name, 2 * len(name)).replace(_HIDDEN, "")) >= _PIECE


def redact_reply(route: Route, reply: Reply) -> None:
    if reply.error:
        reply.error = reply.error[0], redact(route, reply.error[1])
    if reply.id:
        reply.id = redact(route, reply.id)
