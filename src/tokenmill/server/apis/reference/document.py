"""Completes FastAPI's OpenAPI document. This runs when it is first asked for, not at start-up.

A field's description is the docstring below it. Pydantic could read those of requests, but it would
do so as each class is defined, which slows every start.
"""

import ast
import functools
import inspect
import itertools
import json
import sys
from collections.abc import Iterator

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel
from typing_extensions import get_original_bases, is_typeddict

from tokenmill.config.json import Json
from tokenmill.server.apis.chat.schema import ChatChunk
from tokenmill.server.apis.completions.schema import Completion

_PACKAGE = "tokenmill.server."
_CHUNKS = {"/v1/chat/completions": ChatChunk, "/v1/completions": Completion}
"""What each event of a route's stream holds."""


def build_document(app: FastAPI) -> dict[str, Json]:
    # FastAPI describes only what some route returns, so each chunk gets a route for a moment.
    extra = [APIRoute(f"/chunk{p}", lambda: None, response_model=c) for p, c in _CHUNKS.items()]
    document = get_openapi(
        title=app.title,
        version=app.version,
        description=app.description,
        routes=[*app.routes, *extra],
    )
    paths = document["paths"]
    for path in _CHUNKS:
        chunk = paths.pop(f"/chunk{path}")["get"]["responses"]["200"]["content"]["application/json"]
        stream = paths[path]["post"]["responses"]["200"]["content"]["text/event-stream"]
        stream["x-event-data"] = chunk["schema"]
    kinds = dict(_wire_types())
    for title, fields in _objects(document):
        kind = kinds.get((title, *sorted(fields)))
        _describe(fields, _descriptions(kind) if kind else {})
    return document


def _objects(node: Json) -> Iterator[tuple[str, dict[str, Json]]]:
    """The title and the fields of each schema of an object. A form's lies within its route."""
    match node:
        case {"title": str(title), "properties": dict(fields)}:
            yield title, fields
        case dict():
            for child in node.values():
                yield from _objects(child)


def _describe(fields: dict[str, Json], texts: dict[str, str]) -> None:
    for name, field in fields.items():
        if not isinstance(field, dict):
            continue
        match field:
            case _ if name in texts:
                field["description"] = texts[name]
            case {"const": only} | {"anyOf": [{"const": only}, {"type": "null"}]}:
                field["description"] = f"Always `{json.dumps(only)}`."


def _wire_types() -> Iterator[tuple[tuple[str, ...], type]]:
    """By their names and their fields' names, since two APIs may each have a type of one name."""
    modules = [each for name, each in sys.modules.copy().items() if name.startswith(_PACKAGE)]
    for kind in (value for module in modules for value in vars(module).values()):
        if is_typeddict(kind):
            yield (kind.__name__, *sorted(kind.__annotations__)), kind
        elif inspect.isclass(kind) and issubclass(kind, BaseModel):
            yield (kind.__name__, *sorted(map(_on_wire, kind.model_fields))), kind


def _on_wire(name: str) -> str:
    """A field whose name pydantic has a use for, such as `json`, ends in an underscore."""
    return name.removesuffix("_")


def _descriptions(kind: type) -> dict[str, str]:
    texts: dict[str, str] = {}
    for base in reversed(get_original_bases(kind)):
        if base.__module__.startswith(_PACKAGE):
            texts |= _descriptions(base)
    for pair in itertools.pairwise(_class_bodies(kind.__module__).get(kind.__name__, ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                texts[_on_wire(name)] = inspect.cleandoc(text)
    return texts


@functools.cache
def _class_bodies(module: str) -> dict[str, list[ast.stmt]]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}
