"""Turns a pydantic model into the structural OpenAPI schema that Kubernetes accepts."""

import json

from pydantic import BaseModel

from latbench.kube.api import Object

_COPIED_KEYWORDS = {
    *("type", "enum", "pattern", "required", "minimum", "maximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
FREE_FORM = "x-kubernetes-preserve-unknown-fields"
RULES = "x-kubernetes-validations"


def referenced(node: Object, definitions: Object) -> Object:
    """The definition that the node's `$ref` points to."""
    definition: Object = definitions[node["$ref"].rpartition("/")[2]]
    return definition


def _inlined(node: Object, definitions: Object) -> Object:
    if "$ref" in node:
        definition = referenced(node, definitions)
        own = {key: value for key, value in node.items() if key != "$ref"}
        node = definition | own | {"model": definition["title"]}
    alternatives = [*node.get("anyOf", []), *node.get("oneOf", [])]
    forms = [form for form in alternatives if form != {"type": "null"}]
    rest = {key: value for key, value in node.items() if key not in ("anyOf", "oneOf")}
    if len(forms) == 1:
        return _inlined(forms[0], definitions) | rest
    if forms:
        return rest | {"forms": [_inlined(form, definitions) for form in forms]}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            rest[key] = _inlined(node[key], definitions)
    if "properties" in node:
        rest["properties"] = {name: _inlined(field, definitions) for name, field in node["properties"].items()}
    return rest


def inlined_schema(model: type[BaseModel]) -> Object:
    """The model's JSON schema without references, and with `X or null` as plain X, since null is absent to Kubernetes.

    Two keys are added. `model` names the model behind a mapping, and `forms` lists the types of a field with several.
    """
    schema = model.model_json_schema(by_alias=True)
    return _inlined(schema | {"model": schema["title"]}, schema.get("$defs", {}))


def description(node: Object) -> str:
    """The field's description on one line, with its default."""
    text = " ".join(node.get("description", "").split())
    default = node.get("default")
    if isinstance(default, str):
        return f"{text} Default: {default}."
    if isinstance(default, int | float):
        return f"{text} Default: {json.dumps(default)}."
    return text


def _enforceable_rules(node: Object) -> list[Object]:
    """CEL cannot see a field that has no single type, so a rule on such a field is left to the operator."""
    untyped = [f"self.{name})" for name, field in node["properties"].items() if "forms" in field]
    return [rule for rule in node[RULES] if not any(name in rule["rule"] for name in untyped)]


def _structural(node: Object) -> Object:
    schema: Object = {"description": description(node)} if node.get("description") else {}
    if "forms" in node:  # Kubernetes has no type for "a number or a mapping", so the operator checks such a field.
        return schema | {FREE_FORM: True}
    schema |= {key: node[key] for key in node if key in _COPIED_KEYWORDS or key.startswith("x-kubernetes-")}
    if node.get("format") == "date-time":
        schema["format"] = "date-time"
    if "const" in node:
        schema["enum"] = [node["const"]]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if exclusive in node:
            schema |= {bound: node[exclusive], exclusive: True}
    if "items" in node:
        schema["items"] = _structural(node["items"])
    if "properties" in node:
        schema["properties"] = {name: _structural(field) for name, field in node["properties"].items()}
        if RULES in node:
            schema[RULES] = _enforceable_rules(node)
    additional = node.get("additionalProperties")
    if additional is True:
        schema[FREE_FORM] = True
        if "properties" not in node:
            # Otherwise the API server records an owner for each field in it, and compares them all on every write.
            schema["x-kubernetes-map-type"] = "atomic"
    elif additional:
        schema["additionalProperties"] = _structural(additional)
    return schema


def structural_schema(model: type[BaseModel]) -> Object:
    """Defaults are described and not applied, so that a stored spec reads as it was written."""
    return _structural(inlined_schema(model))
