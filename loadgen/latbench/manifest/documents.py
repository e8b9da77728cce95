"""Reads YAML or JSON documents into the JSON values that kubectl would send, and remembers where each value stood."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from latbench.errors import BadInput
from latbench.spec.size import MAX_DEPTH, TOO_DEEP

MAX_BYTES = 3 * 2**20  # The API server's own limit on a request.
MAX_VALUES = 100_000
_HINTS = {
    rb"(?m)^ *\t.*\Z": "indent with spaces, not a tab",
    rb"\xc2\xa0": "replace the no-break spaces, which come with text copied from a web page",
    rb"```": "remove the Markdown fence",
    rb"(?m)^ *//": "a comment starts with #",
}
Steps = Sequence[str | int]


class _Loader(yaml.CSafeLoader):
    """Unlike PyYAML, Kubernetes keeps dates and 1:30 as text and takes 1e3 for a whole number."""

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
        nodes = _children(self.node)[key][1].value
        return [Document(value, node) for value, node in zip(self.value[key], nodes, strict=True)]

    def line(self, path: Steps = ()) -> int:
        """The line of the value at the path, or of its nearest parent that exists."""
        label = node = self.node
        for step in path:
            if (child := _children(node).get(step)) is None:
                break
            label, node = child
        return _line(label)


def _line(part: yaml.Node | yaml.Event) -> int:
    return int(part.start_mark.line) + 1 if part.start_mark else 1


def _children(node: yaml.Node) -> dict[str | int, tuple[yaml.Node, yaml.Node]]:
    if isinstance(node, yaml.MappingNode):
        return {key.value: (key, value) for key, value in node.value}
    return {index: (item, item) for index, item in enumerate(node.value)} if isinstance(node, yaml.SequenceNode) else {}


def _check_limits(data: bytes) -> None:
    """Works on the flat stream of events, because building the tree is what a deep or aliased file makes costly."""
    values = size = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    parents: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent | yaml.ScalarEvent):
            parents.append((event.anchor, values, size))
            anchors.pop(event.anchor, None)
            values, size = values + 1, size + len(getattr(event, "value", ""))
        if isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent):
            anchor, values_before, size_before = parents.pop()
            anchors[anchor] = values - values_before, size - size_before
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise BadInput(f"line {_line(event)}: *{event.anchor} names no earlier &anchor; quote it if it is text")
            values, size = values + anchors[event.anchor][0], size + anchors[event.anchor][1]
        if values > MAX_VALUES or size > MAX_BYTES:
            limit = f"{MAX_VALUES:,} keys and values or {MAX_BYTES >> 20} MiB"
            raise BadInput(f"line {_line(event)}: more than {limit}, with aliases expanded; split the file")
        _check_depth(event, len(parents))


def _check_depth(part: yaml.Node | yaml.Event, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise BadInput(f"line {_line(part)}: {TOO_DEEP}")


def _check_keys(node: yaml.Node, depth: int = 0) -> None:
    _check_depth(node, depth)  # Again, because aliases add levels.
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
        if not isinstance(key, yaml.ScalarNode):
            raise BadInput(f"line {_line(key)}: a key must be text; is this a template that was not rendered?")
        if key.value in lines and key.tag != _TAG + "merge":
            raise BadInput(f"line {_line(key)}: {key.value!r} is already set on line {lines[key.value]}; keep one")
        lines[key.value] = _line(key)
    for child in node.value if isinstance(node, yaml.CollectionNode) else []:
        _check_keys(child[1] if isinstance(child, tuple) else child, depth + 1)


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
    """JSON is YAML, but for its way of escaping an emoji as two halves."""
    if not data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return data
    escape = rb"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\."
    return re.sub(escape, lambda found: json.loads(b'"%s"' % found[1]).encode() if found[1] else found[0], data)


def read_documents(data: bytes) -> list[Document]:
    """The documents that are not empty. An error's message starts with its line."""
    if len(data) > MAX_BYTES:
        raise BadInput(f"line 1: larger than {MAX_BYTES >> 20} MiB, which is the limit for a manifest")
    try:
        return list(_documents(_as_yaml(data)))
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        problem = f"not valid YAML: {error.problem}"
        if error.context_mark and error.context_mark.line != index:
            problem += f" {error.context} from line {error.context_mark.line + 1}"
        if "nesting depth" in problem:  # libyaml looks ahead, and so can meet its own limit before ours.
            problem = TOO_DEEP
        nearby = b"\n".join(data.splitlines()[max(0, index - 2) : index + 1])
        problem += next((f"; {hint}" for sign, hint in _HINTS.items() if re.search(sign, nearby)), "")
        raise BadInput(f"line {index + 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise BadInput(f"line {line}: {error.reason}; save the file as UTF-8 text") from None
