"""Masks what looks like a credential in specs, command lines and logs, since results get passed around."""

import re
from typing import Any

_NAME = r"(?:api[-_]?key|[-_]key|token|secret|password)"
_IS_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
# A flag may take several values, as --api-key does. A name and its value may also sit in a script, JSON or a log line.
# NUL stands between the arguments of a command line.
_VALUES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![\w-])--[\w-]*?{_NAME}((?:[\s\0]+(?!--)[^\s\0]+)+)",
        rf"""{_NAME}["']?(?:=|: ?)(\[[^][\0]*\]|[^\s\0,}}]+)""",
        r"://[^/\s\0:@]*:([^/\s\0@]+)@",
        r"\bBearer ([^\s\0]+)",
    )
]
_MASK = "***"


def without_signature(url: str) -> str:
    """A file's URL may hold a password or a signature."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)


def _masked_text(text: str) -> str:
    def hide(match: re.Match[str]) -> str:
        start, end = (at - match.start() for at in match.span(1))
        # Never longer than before, so that a spec stays within its limits.
        return match[0][:start] + re.sub(r"[^\s\0]+", lambda word: _MASK[: len(word[0])], match[1]) + match[0][end:]

    for pattern in _VALUES:
        text = pattern.sub(hide, text)
    return text


def masked(value: Any) -> Any:
    """Any part of a pod: a list of words is taken for a command line."""
    match value:
        case str():
            return _masked_text(value)
        case [_, *_] if all(isinstance(word, str) and "\0" not in word for word in value):
            return _masked_text("\0".join(value)).split("\0")
        case list():
            return list(map(masked, value))
        case {"name": str(name), "value": _} if _IS_NAME.search(name):
            return value | {"value": _MASK}
        case dict():
            return {field: masked(part) for field, part in value.items()}
    return value


def masked_log(log: str, container: dict[str, Any]) -> str:
    """Also masks, wherever it stands, each key that the container's command line or variables spell out."""
    line = "\0".join([*container.get("command", []), *container.get("args", [])])
    values = [found for pattern in _VALUES for found in pattern.findall(line)]
    values += [item.get("value", "") for item in container.get("env", []) if _IS_NAME.search(item["name"])]
    for key in re.findall(r"[^\s\0]{6,}", " ".join(values)):
        log = log.replace(key, _MASK)
    return "\n".join(map(_masked_text, log.splitlines()))


def masked_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Changes a dumped spec in place. It stays a valid one."""
    for file in (spec["workload"].get("dataset"), spec["load"].get("replay", {}).get("trace")):
        if file and "url" in file:
            file["url"] = without_signature(file["url"])
    for part in (spec, *(target.get("vllm", {}) for target in spec["targets"])):
        part.update({field: masked(part[field]) for field in part.keys() & {"args", "env", "podTemplate"}})
    return spec
