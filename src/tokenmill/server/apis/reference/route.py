"""`/openapi.json` and `/docs`. They need no key, which a browser could not send."""

import html
import json
import shlex
from importlib.resources import files

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse

from tokenmill.config.json import Json, JsonObject

router = APIRouter(include_in_schema=False)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ORIGIN = "http://origin.invalid/"
"""Stands for the address that a reader used."""


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
def openapi(request: Request) -> JSONResponse:
    return JSONResponse(_document(request.app))


@router.get("/docs")
def page(request: Request) -> HTMLResponse:
    state = request.app.state
    if not hasattr(state, "reference"):  # Anyone may ask for it, so it must be cheap.
        state.reference = _render(request.app)
    text = state.reference.replace(_ORIGIN, html.escape(str(request.base_url)))
    return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY})


def _document(app: FastAPI) -> dict[str, Json]:
    from tokenmill.server.apis.reference.document import build_document

    app.openapi_schema = app.openapi_schema or build_document(app)
    return app.openapi_schema


def _render(app: FastAPI) -> str:
    import jinja2
    import yaml

    folder = files("tokenmill.server.apis.reference")
    source = folder.joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        _document(app),
        examples=yaml.safe_load(folder.joinpath("examples.yaml").read_text("utf-8")),
        command=_command,
        has_key=bool(app.state.options.api_key),
    )


def _command(method: str, path: str, example: JsonObject, has_key: bool) -> str:
    verb = "" if method == "get" or example else f"-X {method.upper()} "
    lines = [f"curl {verb}{shlex.quote(_ORIGIN + path[1:])}"]
    if has_key:
        lines.append('-H "Authorization: Bearer $KEY"')
    if isinstance(form := example.get("form"), dict):
        lines += [f"-F {name}={value}" for name, value in form.items()]
    elif "request" in example:
        lines.append('-H "Content-Type: application/json"')
        lines.append(f"-d {shlex.quote(json.dumps(example['request']))}")
    return " \\\n  ".join(lines)
