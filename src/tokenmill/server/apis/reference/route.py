"""`/openapi.json` and `/docs`. They need no key, which a browser could not send."""

import json
import shlex
from importlib.resources import files

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, JSONResponse

from tokenmill.config.json import Json, JsonObject

router = APIRouter(include_in_schema=False)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def _document(request: Request) -> dict[str, Json]:
    from tokenmill.server.apis.reference.document import build_document

    request.app.openapi_schema = request.app.openapi_schema or build_document(request.app)
    document: dict[str, Json] = request.app.openapi_schema
    return document


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
def openapi(request: Request) -> JSONResponse:
    return JSONResponse(_document(request))


@router.get("/docs")
def page(request: Request) -> HTMLResponse:
    import jinja2
    import yaml

    has_key = bool(request.app.state.options.api_key)

    def command(method: str, path: str, example: JsonObject) -> str:
        """For a shell."""
        verb = "" if method == "get" or example else f"-X {method.upper()} "
        lines = [f"curl {verb}{shlex.quote(str(request.base_url) + path[1:])}"]
        if has_key:
            lines.append('-H "Authorization: Bearer $KEY"')
        if isinstance(form := example.get("form"), dict):
            lines += [f"-F {name}={value}" for name, value in form.items()]
        elif "request" in example:
            lines.append('-H "Content-Type: application/json"')
            lines.append(f"-d {shlex.quote(json.dumps(example['request']))}")
        return " \\\n  ".join(lines)

    folder = files("tokenmill.server.apis.reference")
    template = jinja2.Template(folder.joinpath("page.html").read_text("utf-8"), autoescape=True)
    examples = yaml.safe_load(folder.joinpath("examples.yaml").read_text("utf-8"))
    text = template.render(_document(request), examples=examples, command=command, has_key=has_key)
    return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY})
