"""How many GPUs a vLLM command line spreads the model over."""

import math
import re
from itertools import pairwise
from string import Template

from latbench.kube.api import Object
from latbench_operator.pods.shell import inline_script, server_words
from latbench_operator.pods.variables import command_words, expand, literal_values

_FLAGS = {
    "tensor": ("--tensor-parallel-size", "-tp"),
    "pipeline": ("--pipeline-parallel-size", "-pp"),
    "context": ("--prefill-context-parallel-size", "-pcp"),
    "data": ("--data-parallel-size", "-dp"),
    "local data": ("--data-parallel-size-local", "-dpl"),
}
Sizes = dict[str, int | None]
"""By kind, the sizes that are set. None is a size that only the running pod can know."""


def sizes_in(words: list[str]) -> Sizes:
    """As in vLLM, the last of several values holds, and a configuration file gives way to flags."""
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("-") else [word])]
    sizes: Sizes = {"file": None} if "--config" in parts else {}
    for flag, value in pairwise(parts):
        for kind, spellings in _FLAGS.items():
            if flag.replace("_", "-") in spellings:
                sizes[kind] = int(value) if re.fullmatch(r"[1-9]\d{0,5}", value) else None
    return sizes


def sizes_of(container: Object) -> Sizes:
    values = literal_values(container)
    line = [expand(word, values) for word in command_words(container)]
    words = server_words(line)
    if inline_script(line):
        words = [part for word in words for part in Template(word).safe_substitute(values).split()]
    return sizes_in(words)


def tensor_groups(sizes: Sizes) -> int | None:
    """How many groups of tensor-parallel GPUs one pod runs. None if that cannot be told."""
    unused = {"tensor", "data"} if "local data" in sizes else {"tensor"}
    factors = [size for kind, size in sizes.items() if kind not in unused]
    return None if None in factors else math.prod(filter(None, factors))


def gpus_per_model_copy(sizes: Sizes) -> int:
    """At least this many GPUs hold one copy of the model."""
    return math.prod(sizes.get(kind) or 1 for kind in ("tensor", "pipeline", "context"))
