"""Masks credentials in specs, command lines, logs and servers' errors, since results get passed around."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from latbench.secret_names import is_secret_name, is_secret_parameter

_MASK = "***"
# Shorter keys are placeholders such as EMPTY or vllm, and hiding those would mangle what the server says.
_MIN_KEY_LENGTH = 6
KEY_PIECE_LENGTH = 8
HIDDEN = "[hidden]"
# A server may echo a key escaped for a URL, JSON or HTML, even several times over.
# Escaping leaves only letters and digits alone, so a key is looked for by those.
_NOT_ALPHANUMERIC = re.compile(
    r"%(?:25)*[0-9a-f]{2}"  # an escape in a URL
    r"|\\+u00[0-9a-f]{2}"  # an escape in JSON
    r"|&(?:amp;)*#?\w{2,6};"  # an escape in HTML
    r"|[^a-z0-9]",
    re.IGNORECASE | re.ASCII,
)

# In these patterns, NUL stands between the arguments of a command line.
_NAME = re.compile(r"[\w.-]+")
_WORD = re.compile(r"[^\s\0]+")
# A flag may take several values, as --api-key does.
_FLAG_VALUES = re.compile(r"((?:[\s\0]+(?!--)[^\s\0]+)+)")
# What follows a name in a script, in JSON, in a header or in a log line.
_ASSIGNED_VALUE = re.compile(
    r"""(?:\\?["'])?"""  # the quote that closes the name
    r"(?:=|: ?| = )"
    r"(?:(?i:Basic|Bearer|Token|Api-?Key) )?"
    r"(\[[^][\0]*\]"  # a list
    r"""|"[^"\0]*"|'[^'\0]*'"""  # a quoted text
    r"|[^\s\0,}]+(?:(?<=;) [\w-]+=[^\s\0,}]+)*)"  # a word, with any further cookies
)
_QUERY_PARAMETER = re.compile(r"[?&]([\w.%-]+)=([^\s\0&#]+)")
# Values that are credentials under any name: a URL's login, a bearer token, a JWT, providers' keys and PEM keys.
_SECRET_VALUES = [
    re.compile(r"://[^/\s\0:@]*:([^/\s\0]+)@"),
    re.compile(r"://([^/\s\0:@]+)@"),
    re.compile(r"\b(?i:Bearer) ([^\s\0]+)"),
    re.compile(r"\bBasic ([A-Za-z0-9+/]{14,}={0,2})(?![^\s\0])"),
    re.compile(r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*)"),
    re.compile(r"(?<![\w-])((?:sk|csk|xai|nvapi|pplx|glpat)-[\w-]{20,}|(?:hf|gsk|ghp|gho|ghs|r8|fw)_[^\W_]{20,})"),
    re.compile(r"(?<![\w-])(AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16}|github_pat_\w{20,})"),
    re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([^-\0]+)"),
]
_POD_FIELDS = {"args", "env", "podTemplate"}
_FILE_FIELDS = {"dataset", "trace"}
_MESSAGE_FIELDS = {"example", "log", "message", "notes", "reasons"}

Span = tuple[int, int]


def _alphanumerics(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", text).lower()


def _alphanumeric_positions(text: str) -> list[int]:
    """Where each character of `_alphanumerics(text)` stands in the text."""
    blanked = _NOT_ALPHANUMERIC.sub(lambda match: " " * len(match[0]), text)
    return [position for position, char in enumerate(blanked) if char != " "]


@cache
def _key_pieces(key: str) -> tuple[int, frozenset[str]]:
    """A length, and every run of that many letters and digits in the key."""
    letters = _alphanumerics(key)
    length = max(min(KEY_PIECE_LENGTH, len(letters)), _MIN_KEY_LENGTH)
    return length, frozenset(letters[start : start + length] for start in range(len(letters) - length + 1))


def _without_key_pieces(key: str, text: str) -> str:
    length, pieces = _key_pieces(key)
    letters = _alphanumerics(text)
    starts = [start for start in range(len(letters) - length + 1) if letters[start : start + length] in pieces]
    if not starts:
        return text
    positions = _alphanumeric_positions(text)
    parts = []
    hidden_until = 0
    for start in starts:
        if positions[start] >= hidden_until:  # Pieces that overlap are hidden as one.
            parts += [text[hidden_until : positions[start]], HIDDEN]
        hidden_until = positions[start + length - 1] + 1
    return "".join(parts) + text[hidden_until:]


def hide(key: str, text: str) -> str:
    """The text with the key and each piece of it hidden, even where it is escaped, wrapped or cut off."""
    text = _without_key_pieces(key, text)
    return text.replace(key, HIDDEN) if len(key) >= _MIN_KEY_LENGTH else text


def without_signature(url: str) -> str:
    """A file's URL without its login and its query, which may hold a password or a signature."""
    # A password may contain a slash, so a colon that is not followed by a port is taken for the start of one.
    without_login = re.sub(r"^(\w+://)(?:[^/]*|[^/:\[]*:(?!\d+/)[^@]*)@", r"\1", url)
    return re.sub(r"[?#].*", "", without_login)


def _is_secret_field(name: str) -> bool:
    """Kubernetes and JSON Schema use a bare `key` for much that is no secret."""
    return name != "key" and is_secret_name(name)


def _evident_secrets(text: str) -> Iterator[Span]:
    """Where the text has secrets that can be recognised by their form alone, even in prose."""
    for pattern in _SECRET_VALUES:
        yield from (match.span(1) for match in pattern.finditer(text))
    for match in _QUERY_PARAMETER.finditer(text):
        if is_secret_parameter(unquote(match[1])):
            yield match.span(2)


def _named_secrets(text: str) -> Iterator[Span]:
    """Where the text has values that follow a secret's name, as in `TOKEN=abc` or `--api-key abc`."""
    position = 0
    while name := _NAME.search(text, position):
        position = name.end()
        is_query_parameter = text[name.start() - 1 : name.start()] in ("?", "&")
        if is_query_parameter or not _is_secret_field(name[0]):
            continue
        value = _ASSIGNED_VALUE.match(text, position)
        if not value and name[0].startswith("--"):
            value = _FLAG_VALUES.match(text, position)
        if value:
            yield value.span(1)
            position = value.end()


def _with_masks(text: str, spans: Iterable[Span]) -> str:
    """The text with each span masked. It never gets longer, so that a spec stays within its limits."""
    parts, position = [], 0
    for start, end in sorted(spans):
        if end > position:
            secret = text[max(start, position) : end]
            parts += [text[position:start], _WORD.sub(lambda word: _MASK[: len(word[0])], secret)]
            position = end
    return "".join(parts) + text[position:]


def masked_prose(text: str) -> str:
    """For a URL, a prompt or a message, where a word such as `token:` need not introduce a secret."""
    return _with_masks(text, _evident_secrets(text))


def _masked_text(text: str) -> str:
    return _with_masks(text, [*_evident_secrets(text), *_named_secrets(text)])


def masked_value(name: str, value: str) -> str:
    """The value of an environment variable or a header, as it may be stored."""
    return _MASK[: len(value)] if is_secret_name(name) else _masked_text(value)


def _is_command_line(value: list[Any]) -> bool:
    return bool(value) and all(isinstance(word, str) and "\0" not in word for word in value)


def masked(value: Any, *, prose: bool = False) -> Any:
    """A copy of any part of a pod, with its secrets masked. A list of texts is taken for a command line.

    Set `prose` for a part of a request's body, whose texts are masked as `masked_prose` does.
    """
    match value:
        case str():
            return masked_prose(value) if prose else _masked_text(value)
        case list() if not prose and _is_command_line(value):
            return _masked_text("\0".join(value)).split("\0")
        case list():
            return [masked(item, prose=prose) for item in value]
        case {"name": str(name), "value": str() | int() as plain} if is_secret_name(name):
            return value | {"value": masked_value(name, str(plain))}
        case dict():
            return {field: _masked_field(field, part, prose) for field, part in value.items()}
    return value


def _masked_field(field: str, value: Any, prose: bool) -> Any:
    if _is_secret_field(field):
        if isinstance(value, str):
            return masked_value(field, value)
        if isinstance(value, list):
            return [_masked_field(field, item, prose) for item in value]
    return masked(value, prose=prose)


def masked_log(log: str, container: dict[str, Any]) -> str:
    """The log with its secrets masked, including any that the container's command line or variables contain."""
    settings = {field: container.get(field, []) for field in ("command", "args", "env")}
    for key in _removed_words(settings, masked(settings)):
        log = log.replace(key, _MASK)
    return "\n".join(map(_masked_text, log.splitlines()))


def masked_spec(value: Any, field: str = "") -> Any:
    """A copy of a dumped spec, or of its part at `field`, with its secrets masked. A valid spec stays valid."""
    match value:
        case _ if field in _POD_FIELDS or field == "headers":
            return masked(value)
        case _ if field == "extraBody":
            return masked(value, prose=True)
        case str() if field == "url":
            return masked_prose(value)
        case {"url": str(url)} if field in _FILE_FIELDS:
            return value | {"url": without_signature(url)}
        case dict():
            return {name: masked_spec(part, name) for name, part in value.items()}
        case list():
            return [masked_spec(item) for item in value]
    return value


def _removed_words(original: Any, shown: Any) -> Iterator[str]:
    """The words that masking took out of `original` to give `shown`."""
    if original == shown:
        return
    if isinstance(original, dict):
        for field, part in original.items():
            if field not in _FILE_FIELDS:  # A file's URL loses its whole query, secret or not.
                yield from _removed_words(part, shown[field])
    elif isinstance(original, list):
        for item, shown_item in zip(original, shown, strict=True):
            yield from _removed_words(item, shown_item)
    else:
        words = re.split(r"""[\s"',;:=?&@]+""", str(original))
        yield from (word for word in words if len(word) >= _MIN_KEY_LENGTH and word not in shown)


def literal_secrets(spec: dict[str, Any]) -> list[str]:
    """The credentials that are written out in a dumped spec."""
    return sorted(set(_removed_words(spec, masked_spec(spec))))


def without_secrets(value: Any, secrets: list[str], field: str = "") -> Any:
    """A copy of a dumped part of a result, with the secrets hidden in each message, where a server may echo them."""
    match value:
        case dict():
            return {name: without_secrets(part, secrets, name) for name, part in value.items()}
        case list():
            return [without_secrets(item, secrets, field) for item in value]
        case str() if field in _MESSAGE_FIELDS:
            for secret in secrets:
                value = hide(secret, value)
    return value
