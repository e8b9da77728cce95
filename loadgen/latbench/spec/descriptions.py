"""Puts the docstrings under a model's fields into its JSON schema.

pydantic's use_attribute_docstrings would parse the source of every model at each start of every process.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel


@cache
def _field_docstrings(model: type) -> dict[str, str]:
    docstrings = {}
    [class_definition] = ast.parse(inspect.getsource(model)).body
    for statement_and_next in pairwise(ast.iter_child_nodes(class_definition)):
        match statement_and_next:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


def describe_fields(schema: dict[str, Any], model: type[BaseModel]) -> None:
    model_and_parents = model.__mro__[: model.__mro__.index(BaseModel)]
    for ancestor in reversed(model_and_parents):
        for name, text in _field_docstrings(ancestor).items():
            if field := model.model_fields.get(name):
                schema["properties"][field.alias]["description"] = text
