"""The playground: a page at `/` and its files. They are static, and need no key."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
    "txt": "text/plain",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
"""The last rule makes the browser refuse any string as markup, so model text cannot become one."""
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "X-DNS-Prefetch-Control": "off",  # Or a link in a reply would be looked up unasked.
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return _respond("static", "index.html", "text/html")


@router.api_route("/playground/{name}", methods=["GET", "HEAD"])
def asset(name: str) -> Response:
    return _respond("static", name, _MEDIA_TYPES.get(name.rpartition(".")[2]))


@router.api_route("/playground/vendor/{name}", methods=["GET", "HEAD"])
def library(name: str) -> Response:
    return _respond("static/vendor", name, _MEDIA_TYPES.get(name.rpartition(".")[2]))


def _respond(folder: str, name: str, media_type: str | None) -> Response:
    listed = files("tokenmill.server.apis.playground").joinpath(folder).iterdir()
    found = {file.name: file for file in listed}
    if media_type is None or name not in found:
        raise HTTPException(404)
    return Response(found[name].read_bytes(), media_type=media_type, headers=_HEADERS)
