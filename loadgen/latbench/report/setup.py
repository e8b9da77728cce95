"""The report's account of how each target was set up, and the manifest that runs the benchmark again."""

import yaml

from latbench.report.views import RunView
from latbench.result.formatting import number
from latbench.result.run import Result
from latbench.spec.benchmark import GROUP, KIND, VERSION

_SPELLINGS = {
    "gpu": "GPU",
    "gpus": "GPUs",
    "cpus": "CPUs",
    "api": "API",
    "tls": "TLS",
    "len": "length",
    "args": "flags",
    "env": "environment",
}
_UNITS = {" ms": ", ms", " mib": ", MiB", " seconds": ", s"}


def _heading(field: str) -> str:
    text = " ".join(_SPELLINGS.get(word, word) for word in field.split("_"))
    for suffix, unit in _UNITS.items():
        if text.endswith(suffix):
            text = text.removesuffix(suffix) + unit
    return text if text.startswith("latbench") else text[0].upper() + text[1:]


def _text(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return number(value)
        case list():
            return " ".join(value)
        case dict():
            return "; ".join(f"{key.replace('_', ' ')} {_text(item)}" for key, item in value.items())
    return str(value)


def fields(run: RunView) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """The set-up that all targets share, and then each one's own."""
    own = {}
    for target_view in run.target_views:
        known = target_view.target.setup.model_dump(by_alias=False, exclude_none=True)
        for field in ("env", "resources"):
            # Their keys are names to be read as written.
            known[field] = [f"{name}={value}" for name, value in known.get(field, {}).items()]
        own[target_view.name] = {_heading(field): text for field, value in known.items() if (text := _text(value))}
    first = next(iter(own.values()), {})
    shared = {key: text for key, text in first.items() if all(setup.get(key) == text for setup in own.values())}
    return shared, {name: {key: setup[key] for key in setup if key not in shared} for name, setup in own.items()}


def manifest(result: Result) -> str:
    """With every default written out, so that a later release runs the same load."""
    spec = {field: value for field, value in result.spec.items() if field not in ("cancel", "run")}
    resource = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": result.name}, "spec": spec}
    return yaml.safe_dump(resource, sort_keys=False, default_flow_style=None, width=110)
