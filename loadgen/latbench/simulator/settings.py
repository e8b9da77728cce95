"""How the simulated server behaves, apart from its speed."""

from dataclasses import dataclass
from typing import Literal

Imitated = Literal["vllm", "sglang"]
Task = Literal["all", "generate", "embed", "rerank"]


@dataclass(frozen=True)
class Settings:
    engine: Imitated = "vllm"
    models: tuple[str, ...] = ("simulated",)
    max_model_len: int = 32_768
    prefix_caching: bool = True
    reasoning_tokens: int = 0
    error_rate: float = 0.0
    api_key: str | None = None
    old_metric_names: bool = False
    task: Task = "all"
    dimensions: int = 1024
    max_images: int = 64
