"""A pydantic model as the structural OpenAPI schema that Kubernetes accepts."""

import json

from pydantic import BaseModel

from latbench.kube.api import Object

_AS_IS = {"type", "enum", "pattern", "required", "minimum", "maximum"}
_AS_IS |= {f"{bound}{thing}" for bound in ("min", "max") for thing in ("Length", "Items", "Properties")}
FREE_FORM = "x-kubernetes-preserve-unknown-fields"
RULES = "x-kubernetes-validations"


def inline(node: Object, definitions: Object) -> Object:
    """Without references, and with `X or null` as plain X: to Kubernetes, null is absent."""
    if "$ref" in node:
        shared = definitions[node["$ref"].rpartition("/")[2]]
        node = shared | {key: value for key, value in node.items() if key != "$ref"} | {"model": shared["title"]}
    forms = [form for form in node.get("anyOf", node.get("oneOf", [])) if form != {"type": "null"}]
    rest = {key: value for key, value in node.items() if key not in ("anyOf", "oneOf")}
    if len(forms) == 1:
        return inline(forms[0], definitions) | rest
    if forms:
        return rest | {"forms": [inline(form, definitions) for form in forms]}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            rest[key] = inline(node[key], definitions)
    if "properties" in node:
        rest["properties"] = {name: inline(field, definitions) for name, field in node["properties"].items()}
    return rest


def tree(model: type[BaseModel]) -> Object:
    schema = model.model_json_schema(by_alias=True)
    return inline(schema | {"model": schema["title"]}, schema.get("$defs", {}))


def describe(node: Object) -> str:
    text = " ".join(node.get("description", "").split())
    if isinstance(default := node.get("default"), str | int | float):
        return f"{text} Default: {default if isinstance(default, str) else json.dumps(default)}."
    return text


def structural(node: Object) -> Object:
    """Defaults are described and not applied, so that a stored spec reads as it was written."""
    schema: Object = {"description": describe(node)} if node.get("description") else {}
    if "forms" in node:  # Kubernetes has no type for a number or a mapping. The operator checks it.
        return schema | {FREE_FORM: True}
    schema |= {key: node[key] for key in node if key in _AS_IS or key.startswith("x-kubernetes-")}
    if node.get("format") == "date-time":
        schema["format"] = "date-time"
    if "const" in node:
        schema["enum"] = [node["const"]]
    for bound in ("Minimum", "Maximum"):
        if f"exclusive{bound}" in node:
            schema |= {bound.lower(): node[f"exclusive{bound}"], f"exclusive{bound}": True}
    if "items" in node:
        schema["items"] = structural(node["items"])
    if "properties" in node:
        schema["properties"] = {name: structural(field) for name, field in node["properties"].items()}
        # CEL cannot see a field that has no type, so a rule on one is left to the operator too.
        unseen = [f"self.{name})" for name, field in node["properties"].items() if "forms" in field]
        if RULES in schema:
            schema[RULES] = [rule for rule in schema[RULES] if not any(name in rule["rule"] for name in unseen)]
    if (others := node.get("additionalProperties")) is True:
        schema[FREE_FORM] = True
    elif others:
        schema["additionalProperties"] = structural(others)
    return schema
