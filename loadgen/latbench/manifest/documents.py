"""Reads YAML or JSON documents into the JSON values that kubectl would send, and keeps the line of each value."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from latbench.errors import BadInput
from latbench.spec.size import MAX_DEPTH, TOO_DEEP

MAX_BYTES = 3 * 2**20  # The API server's own limit on a request.
MAX_VALUES = 100_000
# Advice for a YAML error, by a pattern that is looked for in the lines up to it.
_SYNTAX_HINTS = {
    rb"(?m)^ *\t.*\Z": "indent with spaces, not a tab",
    rb"\xc2\xa0": "replace the no-break spaces, which come with text copied from a web page",
    rb"```": "remove the Markdown fence",
    rb"(?m)^ *//": "a comment starts with #",
}
FieldPath = Sequence[str | int]
"""The keys and list indexes that lead to a value."""


class _Loader(yaml.CSafeLoader):
    """Reads scalars as Kubernetes does: dates and 1:30 stay text, and 1e3 is a whole number."""

    def construct_number(self, node: yaml.ScalarNode) -> str | float:
        if ":" in node.value:
            return str(node.value)
        if node.tag.endswith("int"):
            return self.construct_yaml_int(node)
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number


_TAG = "tag:yaml.org,2002:"
_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789")
for _name in ("int", "float"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_number)
for _name in ("timestamp", "value"):
    _Loader.add_constructor(_TAG + _name, lambda _, node: node.value)


class Document(NamedTuple):
    value: Any
    node: yaml.Node

    def items(self, key: str) -> list["Document"]:
        """The members of the list under the key."""
        nodes = _children(self.node)[key].node.value
        return [Document(value, node) for value, node in zip(self.value[key], nodes, strict=True)]

    def line(self, path: FieldPath = ()) -> int:
        """The line of the value at the path, or of its nearest parent that exists."""
        start = node = self.node
        for step in path:
            child = _children(node).get(step)
            if child is None:
                break
            start, node = child
        return _line(start)


def _line(part: yaml.Node | yaml.Event) -> int:
    return int(part.start_mark.line) + 1 if part.start_mark else 1


class _Child(NamedTuple):
    start: yaml.Node
    """What begins the child in the file: its key in a mapping, or the child itself in a list."""
    node: yaml.Node


def _children(node: yaml.Node) -> dict[str | int, _Child]:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _Child(key, value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return {index: _Child(item, item) for index, item in enumerate(node.value)}
    return {}


def _check_limits(data: bytes) -> None:
    """Works on the flat stream of events, because building the tree is what a deep or aliased file makes costly."""
    values = 0
    size = 0
    # By anchor, the values and the size that an alias of it adds.
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each value that has begun and not ended, its anchor and the two totals before it.
    open_values: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent | yaml.ScalarEvent):
            open_values.append((event.anchor, values, size))
            anchors.pop(event.anchor, None)
            values += 1
            size += len(getattr(event, "value", ""))
        if isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent):
            anchor, values_before, size_before = open_values.pop()
            anchors[anchor] = values - values_before, size - size_before
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise BadInput(f"line {_line(event)}: *{event.anchor} names no earlier &anchor; quote it if it is text")
            aliased_values, aliased_size = anchors[event.anchor]
            values += aliased_values
            size += aliased_size
        if values > MAX_VALUES or size > MAX_BYTES:
            limit = f"{MAX_VALUES:,} keys and values or {MAX_BYTES >> 20} MiB"
            raise BadInput(f"line {_line(event)}: more than {limit}, with aliases expanded; split the file")
        _check_depth(event, len(open_values))


def _check_depth(part: yaml.Node | yaml.Event, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise BadInput(f"line {_line(part)}: {TOO_DEEP}")


def _check_own_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise BadInput(f"line {_line(key)}: a key must be text; is this a template that was not rendered?")
        if key.value in lines and key.tag != _TAG + "merge":
            raise BadInput(f"line {_line(key)}: {key.value!r} is already set on line {lines[key.value]}; keep one")
        lines[key.value] = _line(key)


def _check_keys(node: yaml.Node, depth: int = 0) -> None:
    _check_depth(node, depth)  # _check_limits does not see the levels that aliases add.
    if isinstance(node, yaml.MappingNode):
        _check_own_keys(node)
        for _, value in node.value:
            _check_keys(value, depth + 1)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, depth + 1)


def _documents(data: bytes) -> Iterator[Document]:
    _check_limits(data)
    for node in yaml.compose_all(data, _Loader):
        _check_keys(node)
        try:
            value = json.loads(json.dumps(_Loader("").construct_document(node), allow_nan=False))
        except (TypeError, ValueError, LookupError) as error:
            raise BadInput(f"line {_line(node)}: this document holds a value that JSON cannot: {error}") from None
        if value is not None:
            yield Document(value, node)


def _as_yaml(data: bytes) -> bytes:
    """JSON is valid YAML, except that it escapes a character such as an emoji as a pair of UTF-16 surrogates."""
    is_json = data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    if not is_json:
        return data

    def unescape_pair(escape: re.Match[bytes]) -> bytes:
        if not escape["pair"]:
            return escape[0]
        character: str = json.loads(b'"' + escape["pair"] + b'"')
        return character.encode()

    # Every other escape is matched too, so that an escaped backslash is not taken for the start of a pair.
    return re.sub(rb"(?P<pair>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\.", unescape_pair, data)


def _syntax_error_message(error: yaml.MarkedYAMLError, data: bytes) -> str:
    line_index = error.problem_mark.line if error.problem_mark else 0
    problem = f"not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != line_index:
        problem += f" {error.context} from line {error.context_mark.line + 1}"
    if "nesting depth" in problem:  # libyaml looks ahead, and so can meet its own limit before ours.
        problem = TOO_DEEP
    message = f"line {line_index + 1}: {problem}"
    last_lines = b"\n".join(data.splitlines()[max(0, line_index - 2) : line_index + 1])
    for pattern, hint in _SYNTAX_HINTS.items():
        if re.search(pattern, last_lines):
            return f"{message}; {hint}"
    return message


def read_documents(data: bytes) -> list[Document]:
    """The documents that are not empty. An error's message starts with its line."""
    if len(data) > MAX_BYTES:
        raise BadInput(f"line 1: larger than {MAX_BYTES >> 20} MiB, which is the limit for a manifest")
    try:
        return list(_documents(_as_yaml(data)))
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_error_message(error, data)) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise BadInput(f"line {line}: {error.reason}; save the file as UTF-8 text") from None
