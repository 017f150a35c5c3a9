"""A request's body as a multipart form of bounded size, with one file."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from tokenmill.server.http.body import bounded_chunks, media_type_of, validate
from tokenmill.server.http.errors import ApiError
from tokenmill.server.http.transport import CLIENT_LEFT, while_connected
from tokenmill.server.options import ServerOptions

logger = logging.getLogger(__name__)

_MEDIA_TYPE = "multipart/form-data"
_MOST_FIELDS = 256


class FormRoute(APIRoute):
    """A route whose `body` depends on `parsed_form`. It is cancelled if the client leaves."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[object, object, Response]]:
        handler, schema = super().get_route_handler(), get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            try:
                fields = await _read_form(request, request.app.state.options)
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            request.state.form = validate(schema, fields)
            request.state.model = fields.get("model")
            response = await while_connected(handler(request), request.receive)
            return response or Response(status_code=CLIENT_LEFT)

        return handle


async def parsed_form(request: Request) -> object:
    return request.state.form


def documented_form(schema: type[BaseModel]) -> dict[str, object]:
    """A route's `openapi_extra`."""
    content = {_MEDIA_TYPE: {"schema": schema.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


async def _read_form(request: Request, options: ServerOptions) -> dict[str, object]:
    """An empty field is absent. One that repeats, also as `name[]` or `name[0]`, is a list."""
    if media_type_of(request) != _MEDIA_TYPE:
        raise ApiError(415, f"Send the body as a form, with the type '{_MEDIA_TYPE}'")
    _check_origin(request, options)
    most = options.max_audio_bytes
    chunks = bounded_chunks(request, most, f"{most} bytes (--max-audio-bytes)")
    parser = MultiPartParser(request.headers, chunks, max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = most  # The file is read whole anyway, and the disk may be read-only.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(400, f"The body is not a valid form: {error.message}") from None
    values = defaultdict[str, list[str | bytes]](list)
    try:
        for key, value in form.multi_items():
            if value:
                name = key.partition("[")[0]
                values[name].append(value if isinstance(value, str) else await value.read())
    finally:
        await form.close()
    fields: dict[str, object] = {
        name: given if len(given) > 1 else given[0] for name, given in values.items()
    }
    if options.enable_log_requests:
        text = json.dumps(fields, default=lambda data: f"{len(data)} bytes")
        logger.info("Body: %s", text[: options.max_log_len])
    return fields


def _check_origin(request: Request, options: ServerOptions) -> None:
    """Unlike JSON, a form can be posted by any web page, without the browser asking first."""
    allowed = {origin.rstrip("/") for origin in options.allowed_origins}
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_foreign and not allowed & {"*", request.headers.get("origin")}:
        raise ApiError(403, "Pages of other sites may not post here; see --allowed-origins")
