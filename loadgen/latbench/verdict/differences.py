"""Lists how compared targets differ other than by GPU, so that a setting's effect is not credited to the hardware."""

import json
from collections.abc import Callable, Iterator, Mapping

from latbench.engines import GPU_DEPENDENT_CACHE_SETTINGS, engine_of
from latbench.redaction import masked_spec
from latbench.result.run import Setup
from latbench.result.stage import StageResult
from latbench.spec.benchmark import BenchmarkSpec

LENGTH_TOLERANCE = 0.05


def differences(spec: BenchmarkSpec, measured: Mapping[str, tuple[Setup, StageResult]]) -> list[str]:
    setups = {name: setup for name, (setup, _) in measured.items()}

    def differing(what: str, value: Callable[[Setup], object]) -> Iterator[str]:
        return _differing(what, {name: value(setup) for name, setup in setups.items()})

    images = list(differing("image", lambda setup: setup.image))
    found = [
        *differing("model", lambda setup: setup.model),
        *differing("server", lambda setup: setup.server),
        *differing("server version", lambda setup: setup.server_version),
        *(images or differing("image digest", lambda setup: setup.image_digest)),
        *differing("latbench's measurement method", lambda setup: setup.measurement_method or 1),
        *differing("GPUs per replica", lambda setup: setup.gpus_per_replica),
        *differing("replicas measured", lambda setup: setup.replicas),
        *_differing("arguments", _unshared({name: _arguments(setup) for name, setup in setups.items()})),
        *_differing("environment", _unshared({name: _assignments(setup.env) for name, setup in setups.items()})),
        *_differing("resources", _unshared({name: _assignments(setup.resources) for name, setup in setups.items()})),
        *differing("the engine's batch defaults, which follow GPU memory", _batch_defaults),
    ]
    configs = {name: setup.cache_config or {} for name, setup in setups.items()}
    for label in sorted({label for config in configs.values() for label in config} - GPU_DEPENDENT_CACHE_SETTINGS):
        found += _differing(label, {name: config.get(label) for name, config in configs.items()})
    targets = masked_spec(spec.model_dump(mode="json", exclude_none=True))["targets"]
    bodies = {target["name"]: target.get("extraBody", {}) for target in targets if target["name"] in measured}
    found += _differing("extraBody", {name: json.dumps(body, sort_keys=True) for name, body in bodies.items()})
    for side in ("prompt", "output"):
        lengths = {name: getattr(stage, f"{side}_tokens") for name, (_, stage) in measured.items()}
        means = {name: length.mean for name, length in lengths.items() if length}
        if means and max(means.values()) > (1 + LENGTH_TOLERANCE) * min(means.values()):
            found += _differing(f"mean {side} tokens", {name: f"{mean:.4g}" for name, mean in means.items()})
    return found


def _differing(what: str, values: Mapping[str, object]) -> Iterator[str]:
    """One line if the targets' values differ. A target whose value is unknown is left out."""
    targets_by_value: dict[str, list[str]] = {}
    for name, value in values.items():
        if value is not None:
            targets_by_value.setdefault(str(value), []).append(name)
    if len(targets_by_value) > 1:
        yield f"{what}: " + "; ".join(f"{value} ({', '.join(names)})" for value, names in targets_by_value.items())


def _arguments(setup: Setup) -> set[str] | None:
    if setup.args is None:
        return None
    return {f"{flag} {value}".removeprefix("arguments").strip() for flag, value in setup.flags.items()}


def _assignments(values: Mapping[str, str] | None) -> set[str] | None:
    return None if values is None else {f"{name}={value}" for name, value in values.items()}


def _unshared(settings: Mapping[str, set[str] | None]) -> dict[str, str]:
    """For each target whose settings are known, those settings that some other target lacks."""
    known = {name: own for name, own in settings.items() if own is not None}
    shared = set.intersection(*known.values()) if known else set()
    return {name: " ".join(sorted(own - shared)) or "none of these" for name, own in known.items()}


def _batch_defaults(setup: Setup) -> str | None:
    """The batch limits that the engine chose for itself, because the arguments leave them unset."""
    defaults = engine_of(setup.server, setup.image).batch_defaults
    if not (defaults and setup.gpu_memory_mib):
        return None
    limits = defaults(setup.gpu_memory_mib / 1024, setup.gpu_product or "")
    return " ".join(f"{flag} {limit}" for flag, limit in limits.items() if flag not in setup.flags) or None
