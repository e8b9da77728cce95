"""The bodies of the Embeddings and Rerank APIs. Their models pool each input into one vector or one score.

A reply is checked for its shape and its count. No vector is turned into Python numbers, which would be slow.
"""

import math
import string
from binascii import a2b_base64
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from latbench.datasets.rows import Message
from latbench.protocol.events import Count

QUERY_ROLE = "query"
"""The role of the message that holds a rerank request's query. Every other message is one input."""
_BASE64_DIGITS = f"{string.ascii_letters}{string.digits}+/".encode()
_DECODED_DIGITS = 128  # 24 numbers
_ZERO_BYTES = b"\x00\x80"  # those of 0.0 and -0.0
_NO_VALUES = "a vector is empty or all zeros"  # as from llama.cpp with a reranking model


class BadOutputs(Exception):
    """The reply does not have one usable vector or score for each input."""


class Checked(NamedTuple):
    tokens: int
    """As the server counts the inputs, or 0."""
    id: str | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None

    @property
    def tokens(self) -> int:
        return self.prompt_tokens or self.total_tokens or 0


class _Embedding(Struct, gc=False):
    embedding: Raw
    index: int | None = None


class _Embeddings(Struct, gc=False):
    data: list[_Embedding]
    id: str | None = None
    usage: _Usage | None = None


class _Score(Struct, gc=False):
    index: int
    relevance_score: float | None = None
    score: float | None = None
    """As TEI and SGLang name it."""
    meta_info: _Usage | None = None
    """Where SGLang counts a document's tokens."""


class _CohereTokens(Struct, gc=False):
    input_tokens: float | None = None


class _CohereMeta(Struct, gc=False):
    tokens: _CohereTokens | None = None


class _Scores(Struct, gc=False):
    results: list[_Score] | None = None
    data: list[_Score] | None = None
    """As Voyage names them."""
    usage: _Usage | None = None
    meta: _CohereMeta | None = None
    id: str | None = None


_decode_embeddings = msgspec.json.Decoder(_Embeddings).decode
_decode_scores = msgspec.json.Decoder(_Scores | list[_Score]).decode
_decode_text = msgspec.json.Decoder(str).decode


def inputs_body(messages: list[Message], inputs_field: dict[str, Any]) -> dict[str, Any]:
    """`inputs_field` has one key, which is the server's name for the inputs."""
    return dict.fromkeys(inputs_field, [message["content"] for message in messages])  # noqa: RUF024


def rerank_body(messages: list[Message], inputs_field: dict[str, Any]) -> dict[str, Any]:
    """A lone text, as preflight sends, gives its first word to the query."""
    first, *documents = messages
    query = first["content"]
    if first["role"] != QUERY_ROLE:
        query, _, rest = query.partition(" ")
        documents = [{"content": rest}]
    return {"query": query} | inputs_body(documents, inputs_field)


def _packed_dimensions(text: bytes, is_float32: bool) -> int:
    """Only the first numbers are decoded, which is several times faster. NaN spreads through a whole vector."""
    digits = text.rstrip(b"=")
    if len(text) % 4 or len(text) - len(digits) > 2 or digits.translate(None, _BASE64_DIGITS):
        raise BadOutputs(f"a vector is a text that is not base64: {text[:80].decode(errors='replace')}")
    dimensions, spare_bytes = divmod(len(digits) * 3 // 4, 4)
    first_bytes = a2b_base64(text[:_DECODED_DIGITS])
    if is_float32 and (spare_bytes or not math.isfinite(sum(memoryview(first_bytes).cast("f")))):
        raise BadOutputs("a vector holds NaN or infinity, or is not of float32 numbers")
    if not first_bytes.lstrip(_ZERO_BYTES) and not a2b_base64(text).lstrip(_ZERO_BYTES):
        raise BadOutputs(_NO_VALUES)
    return dimensions


def _dimensions(vector: bytes, is_float32: bool) -> int:
    """The size of a vector, which is JSON that has proved to be well formed."""
    if vector.startswith(b'"'):
        return _packed_dimensions(_decode_text(vector).encode() if b"\\" in vector else vector[1:-1], is_float32)
    # Each JSON value that is no number has one of these characters. Servers write NaN as null.
    if not vector.startswith(b"[") or any(vector.find(character, 1) > 0 for character in b'[{"lt'):
        raise BadOutputs(f"a vector is not a flat list of numbers: {vector[:80].decode(errors='replace')}")
    if not vector.lstrip(b"[]-0., \t\r\n"):
        raise BadOutputs(_NO_VALUES)
    return int(np.count_nonzero(np.frombuffer(vector, np.uint8) == ord(","))) + 1


def _check_indices(indices: list[int], wanted: int, inputs: int, what: str) -> None:
    if len(indices) != wanted:
        raise BadOutputs(f"the reply has {len(indices)} {what}, and {wanted} were asked for")
    if len(set(indices)) < wanted or min(indices) < 0 or max(indices) >= inputs:
        raise BadOutputs(f"the indices of the {what} are not those of different inputs: {indices[:20]}")


def check_embeddings(body: bytes, inputs: int, fields: dict[str, Any]) -> Checked:
    reply = _decode_embeddings(body)
    indices = [position if each.index is None else each.index for position, each in enumerate(reply.data)]
    _check_indices(indices, inputs, inputs, "vectors")
    # vLLM and Voyage can be asked to pack other numbers than float32.
    is_float32 = fields.keys().isdisjoint(("embed_dtype", "endianness", "output_dtype"))
    sizes = {_dimensions(bytes(each.embedding), is_float32) for each in reply.data}
    if len(sizes) > 1:
        raise BadOutputs(f"the vectors differ in size: {sorted(sizes)[:20]}")
    if is_float32 and (asked := fields.get("dimensions")) and asked != min(sizes):
        raise BadOutputs(f"the vectors have {min(sizes)} dimensions, not the {asked} that extraBody asks for")
    return Checked(reply.usage.tokens if reply.usage else 0, reply.id)


def check_scores(body: bytes, inputs: int, fields: dict[str, Any]) -> Checked:
    reply = _decode_scores(body)
    scores = reply if isinstance(reply, list) else reply.results or reply.data or []
    top = fields.get("top_n") or fields.get("top_k")
    wanted = min(top, inputs) if isinstance(top, int) and top > 0 and len(scores) != inputs else inputs
    _check_indices([each.index for each in scores], wanted, inputs, "scores")
    if any(each.relevance_score is None and each.score is None for each in scores):
        raise BadOutputs("a document has no score")
    if isinstance(reply, list):
        return Checked(sum(each.meta_info.tokens for each in scores if each.meta_info) if wanted == inputs else 0)
    if reply.usage:
        return Checked(reply.usage.tokens, reply.id)
    return Checked(round(reply.meta.tokens.input_tokens or 0) if reply.meta and reply.meta.tokens else 0, reply.id)
