"""The playground: a page at `/` and its files. They are static, and need no key."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
"""The last rule makes the browser refuse any string as markup, so model text cannot become one."""
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return _respond("index.html", "text/html")


@router.api_route("/playground/{name}", methods=["GET", "HEAD"])
def asset(name: str) -> Response:
    return _respond(name, _MEDIA_TYPES.get(name.rpartition(".")[2]))


def _respond(name: str, media_type: str | None) -> Response:
    folder = files("tokenmill.server.apis.playground").joinpath("static")
    found = {file.name: file for file in folder.iterdir()}
    if media_type is None or name not in found:
        raise HTTPException(404)
    return Response(found[name].read_bytes(), media_type=media_type, headers=_HEADERS)
