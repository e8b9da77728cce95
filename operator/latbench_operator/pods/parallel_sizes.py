"""Reads from a server's command line how many GPUs it spreads the model over."""

import math
import re
from itertools import pairwise
from string import Template

from latbench.engines import LAUNCHES
from latbench.kube.api import Object
from latbench_operator.pods.shell import inline_script, server_words
from latbench_operator.pods.variables import command_words, expand, literal_values

Sizes = dict[str, int | None]
"""The size of each type of parallelism that is set. None is a size that only the running pod can know."""
CONFIG_FILE = "file"
"""The key in Sizes that stands for whatever a configuration file sets."""
_PARALLELISM_BY_FLAG = {
    flag: parallelism
    for launch in LAUNCHES.values()
    for parallelism, spellings in launch.parallel_flags.items()
    for flag in spellings
}


def sizes_in(words: list[str]) -> Sizes:
    """As in the server, the last of several values counts, and flags override a configuration file."""
    parts = []
    for word in words:
        parts += word.split("=", 1) if word.startswith("-") else [word]
    sizes: Sizes = {CONFIG_FILE: None} if any(launch.config_flag in parts for launch in LAUNCHES.values()) else {}
    for flag, value in pairwise(parts):
        if parallelism := _PARALLELISM_BY_FLAG.get(flag.replace("_", "-")):
            sizes[parallelism] = int(value) if re.fullmatch(r"[1-9]\d{0,5}", value) else None
    if any(launch.data_within_tensor_flag in parts for launch in LAUNCHES.values()):
        sizes.pop("data", None)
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
    factors = [size for parallelism, size in sizes.items() if parallelism not in unused]
    return None if None in factors else math.prod(filter(None, factors))


def gpus_per_model_copy(sizes: Sizes) -> int:
    """At least this many GPUs hold one copy of the model."""
    return math.prod(sizes.get(parallelism) or 1 for parallelism in ("tensor", "pipeline", "context"))
