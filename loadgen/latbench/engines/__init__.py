"""What latbench knows about each inference engine. To measure another engine, add a row to ENGINES."""

from dataclasses import replace

from latbench.engines.others import LLAMA_CPP, TENSORRT_LLM, TGI
from latbench.engines.row import DRIVER_ADVICE, Engine, Flags, Launch, Metrics, StartFailure
from latbench.engines.sglang import SGLANG, SGLANG_LAUNCH
from latbench.engines.vllm import GPU_DEPENDENT_CACHE_SETTINGS, VLLM, VLLM_LAUNCH

__all__ = [
    "DRIVER_ADVICE",
    "GPU_DEPENDENT_CACHE_SETTINGS",
    "SGLANG",
    "SGLANG_LAUNCH",
    "VLLM",
    "VLLM_LAUNCH",
    "Engine",
    "Flags",
    "Launch",
    "StartFailure",
]


def _simulating(engine: Engine, name: str, owner: str) -> Engine:
    """The simulator exposes the engine's metrics, which the engine's own row already lists."""
    return replace(
        engine,
        name=name,
        owned_by=(owner,),
        is_simulated=True,
        image_word=None,
        metrics=Metrics(),
        batch_defaults=None,
        launch=None,
    )


SIMULATOR = _simulating(VLLM, "simulator", "latbench-simulator")
SIMULATED_SGLANG = _simulating(SGLANG, "SGLang simulator", "latbench-simulator-sglang")

ENGINES = (VLLM, SGLANG, TENSORRT_LLM, TGI, LLAMA_CPP, SIMULATOR, SIMULATED_SGLANG)

LAUNCHES = {engine.launch.name: engine.launch for engine in ENGINES if engine.launch}
"""The engines that the operator can start, by the target's field for each."""

UNIDENTIFIED = Engine(name="unidentified", flags=Flags(*(f"vLLM's {flags}" for flags in VLLM.flags)))
"""What latbench assumes of a server that no row's `owned_by` identifies. Results store no name for it."""


def engine_owning(owned_by: object) -> Engine | None:
    """The engine that puts this `owned_by` in its list of models."""
    return next((engine for engine in ENGINES if owned_by in engine.owned_by), None)


def engine_of(server: str | None, image: str | None) -> Engine:
    """The engine that a result's `setup` names, or else the one that its image's name suggests."""
    named = [engine for engine in ENGINES if engine.name == server]
    in_image = [engine for engine in ENGINES if engine.image_word and engine.image_word in (image or "")]
    return [*named, *in_image, UNIDENTIFIED][0]


def metric_names_by_signal() -> dict[str, list[str]]:
    """The names that any engine has for each signal."""
    names_by_signal: dict[str, list[str]] = {}
    for engine in ENGINES:
        for signal, names in engine.metrics.names.items():
            names_by_signal.setdefault(signal, []).extend(names)
    return names_by_signal


def engines_with_metrics() -> str:
    """The engines whose metrics latbench reads, as words for a message."""
    *others, last = [engine.name for engine in ENGINES if engine.metrics.names]
    return f"{', '.join(others)} or {last}"


def enable_metrics_advice() -> str:
    """How to turn /metrics on, as words for a message."""
    flags = [f"{engine.metrics.enabling_flag} to {engine.name}" for engine in ENGINES if engine.metrics.enabling_flag]
    return f"pass {' or '.join(flags)}"
