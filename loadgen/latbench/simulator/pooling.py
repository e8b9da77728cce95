"""What the simulated model answers to the Embeddings and Rerank APIs, in vLLM's shapes."""

import zlib
from base64 import b64encode
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Raw, Struct
from msgspec.json import encode

from latbench.simulator.batching import Request
from latbench.simulator.settings import Settings

Texts = Annotated[list[str], Meta(min_length=1)]
_DIFFERENT_VECTORS = 16


@lru_cache(maxsize=256)
def _vector(seed: int, dimensions: int, encoding_format: str) -> Raw:
    values = np.random.default_rng(seed).standard_normal(dimensions).astype("<f4")
    values /= np.linalg.norm(values)
    return Raw(encode(b64encode(values.tobytes()).decode() if encoding_format == "base64" else values.tolist()))


class PooledInput:
    """One input of a batch. As in vLLM, it is a request of its own to the engine and in the metrics."""

    stop_reason = "stop"

    def __init__(self, tokens: int, arrived_s: float) -> None:
        self.request = Request(arrived_s, tokens, 1, is_pooled=True)

    def events(self) -> list[bytes]:
        return []


class EmbeddingsBody(Struct):
    input: str | Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, le=16_384)] | None = None

    @property
    def _texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input

    def token_counts(self) -> list[int]:
        """One token a word, and one at either end."""
        return [len(text.split()) + 2 for text in self._texts]

    def outputs(self, settings: Settings) -> dict[str, Any]:
        dimensions = self.dimensions or settings.dimensions
        data = [
            {
                "index": index,
                "object": "embedding",
                "embedding": _vector(zlib.crc32(text.encode()) % _DIFFERENT_VECTORS, dimensions, self.encoding_format),
            }
            for index, text in enumerate(self._texts)
        ]
        return {"object": "list", "data": data}


class RerankBody(Struct):
    query: str
    documents: Texts
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0)] = 0

    def token_counts(self) -> list[int]:
        """A cross-encoder reads the query again with each document."""
        query_tokens = len(self.query.split())
        return [query_tokens + len(document.split()) + 3 for document in self.documents]

    def outputs(self, settings: Settings) -> dict[str, Any]:
        scores = [zlib.crc32(document.encode()) / 2**32 for document in self.documents]
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = [
            {"index": index, "document": {"text": self.documents[index]}, "relevance_score": scores[index]}
            for index in best_first[: self.top_n or None]
        ]
        return {"results": results}
