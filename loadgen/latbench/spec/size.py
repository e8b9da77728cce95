"""Measures the depth and the size of a JSON value, which both have limits."""

import json
from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def is_too_deep(value: Any, max_depth: int = MAX_DEPTH) -> bool:
    """Each mapping or list is a level."""
    if not isinstance(value, dict | list):
        return False
    if max_depth == 0:
        return True
    children = value.values() if isinstance(value, dict) else value
    return any(is_too_deep(child, max_depth - 1) for child in children)


def json_bytes(value: Any) -> int:
    """The size of the value as JSON, with every character escaped that Python or the API server escapes."""
    text = json.dumps(value, separators=(",", ":"))
    escaped_by_api_server = sum(text.count(character) for character in "<>&")
    return len(text) + escaped_by_api_server * (len(r"\u003c") - 1)
