"""A container's environment variables, and its command line as the kubelet expands it."""

import re

from latbench.kube.api import Object
from latbench.redaction import hide, masked, masked_log, masked_value
from latbench_operator.pods.state import all_containers

_HIDDEN = "***"
_KUBELET_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_ANY_REFERENCE = re.compile(r"\$[({]?(\w+)")


def expand(text: str, values: dict[str, str]) -> str:
    """As the kubelet does: $(NAME) stays as it is where NAME is not known, and $$ is a dollar sign."""
    return _KUBELET_REFERENCE.sub(lambda match: "$" if match[0] == "$$" else values.get(match[1], match[0]), text)


def command_words(container: Object) -> list[str]:
    return [*container.get("command", []), *container.get("args", [])]


def _written_values(container: Object) -> list[tuple[str, str]]:
    """A later variable replaces an earlier one of its name."""
    variables = {variable.get("name", ""): variable for variable in container.get("env", [])}
    return [
        (name, str(variable.get("value", ""))) for name, variable in variables.items() if "valueFrom" not in variable
    ]


def literal_values(container: Object) -> dict[str, str]:
    """The variables whose values the pod spells out. Each may refer to those before it."""
    values: dict[str, str] = {}
    for name, value in _written_values(container):
        values[name] = expand(value, values)
    return values


def is_switched_on(container: Object, variable: str) -> bool:
    return literal_values(container).get(variable, "").lower() in ("1", "true")


def _used_as_secrets(container: Object) -> set[str]:
    """The variables that stand where a secret does, as in --api-key=$(NAME), whatever they are called."""
    variables = _written_values(container)
    written = [*command_words(container), *(value for _, value in variables)]
    shown = [*masked(command_words(container)), *(masked_value(name, value) for name, value in variables)]
    references = _ANY_REFERENCE.findall(" ".join(written))
    shown_references = _ANY_REFERENCE.findall(" ".join(shown))
    # A reference that masking has removed stood in the place of a secret.
    secret = {name for name in references if references.count(name) > shown_references.count(name)}
    for name, value in reversed(variables):
        if name in secret:
            secret.update(_ANY_REFERENCE.findall(value))
    return secret


def masked_values(container: Object) -> dict[str, str]:
    """As literal_values, with each secret hidden before another value can take it in."""
    secret = _used_as_secrets(container)
    values: dict[str, str] = {}
    for name, value in _written_values(container):
        values[name] = _HIDDEN if name in secret else masked_value(name, expand(value, values))
    return values


def masked_output(text: str, pod: Object) -> str:
    """What a pod wrote, without the secrets that any of its containers spells out."""
    for container in all_containers(pod):
        values = literal_values(container)
        for name in _used_as_secrets(container) & values.keys():
            text = hide(values[name], text)
        text = masked_log(text, container)
    return text


def _source(reference: Object) -> str:
    """What a reference points to, such as `secretKeyRef hf token`."""
    kind, source = next((kind, source) for kind, source in reference.items() if isinstance(source, dict))
    names = [source[field] for field in ("name", "key", "fieldPath", "resource", "path") if field in source]
    return " ".join([kind, *names])


def shown_environment(container: Object) -> dict[str, str]:
    """The variables as a result shows them: a secret's value is hidden, and a reference is given by what it names."""
    shown = {f"envFrom[{index}]": _source(source) for index, source in enumerate(container.get("envFrom", []))}
    for variable in container.get("env", []):
        if "valueFrom" in variable:
            shown[variable["name"]] = _source(variable["valueFrom"])
    return shown | masked_values(container)
