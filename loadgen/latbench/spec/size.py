"""How deep and how large a JSON value is."""

import json
from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def is_too_deep(value: Any, most: int = MAX_DEPTH) -> bool:
    """Each mapping or list is a level."""
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return most == 0 or any(is_too_deep(part, most - 1) for part in parts)


def json_bytes(value: Any) -> int:
    """With every character escaped that Python or the API server escapes."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&"))
