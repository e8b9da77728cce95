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
def _docstrings(model: type) -> dict[str, str]:
    found = {}
    for pair in pairwise(ast.parse(inspect.getsource(model)).body[0].body):  # type: ignore[attr-defined]
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found


def describe_fields(schema: dict[str, Any], model: type[BaseModel]) -> None:
    for parent in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        for name, text in _docstrings(parent).items():
            if field := model.model_fields.get(name):
                schema["properties"][field.alias]["description"] = text
