"""Completes FastAPI's OpenAPI document. This runs when it is first asked for, not at start-up.

A field's description is the docstring below it. Pydantic reads those of requests; those of replies,
which are `TypedDict`s, are read here.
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
from typing_extensions import get_original_bases, is_typeddict

from tokenmill.config.json import Json
from tokenmill.server.apis.chat.schema import ChatChunk
from tokenmill.server.apis.completions.schema import Completion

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
    # Two APIs may each have a type of one name.
    replies = {(kind.__name__, *sorted(kind.__annotations__)): kind for kind in _reply_types()}
    for schema in document["components"]["schemas"].values():
        fields = schema.get("properties", {})
        kind = replies.get((schema.get("title"), *sorted(fields)))
        texts = _descriptions(kind) if kind else {}
        for name, field in fields.items():
            value = field.get("anyOf", [field])
            if name in texts:
                field["description"] = texts[name]
            elif "const" in value[0] and value[1:] in ([], [{"type": "null"}]):
                field.setdefault("description", f"Always `{json.dumps(value[0]['const'])}`.")
    return document


def _reply_types() -> Iterator[type]:
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenmill.server."):
            yield from filter(is_typeddict, vars(module).values())


def _descriptions(kind: type) -> dict[str, str]:
    texts: dict[str, str] = {}
    for base in filter(is_typeddict, get_original_bases(kind)):
        texts |= _descriptions(base)
    for pair in itertools.pairwise(_class_bodies(kind.__module__).get(kind.__name__, ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                texts[name] = inspect.cleandoc(text)
    return texts


@functools.cache
def _class_bodies(module: str) -> dict[str, list[ast.stmt]]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}
