"""Routes each request through a prompt server and then a decode server. It needs httpx.

    python examples/prompt_decode_router.py --prompt http://host:8001 --decode http://host:8002

The servers share a KV connector's store, as `kv_producer` and `kv_consumer`; docs/connectors.md
has their commands. The first computes the prompt and answers once its blocks are stored. The second
loads them and writes the reply, so a long prompt never slows the replies under way.
"""

import argparse
import json
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

logger = logging.getLogger("router")

SPLIT_PATHS = ("/v1/completions", "/v1/chat/completions")
REPLY_FIELDS = ("stream", "stream_options", "n", "min_tokens", "max_completion_tokens")
REQUEST_HEADERS = ("authorization", "x-api-key", "content-type", "x-request-id")
REPLY_HEADERS = ("content-type", "retry-after", "x-request-id")


def prompt_only(body: bytes) -> bytes | None:
    """The same request for a single token. None for a body that the decode server will refuse."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    kept = {name: value for name, value in fields.items() if name not in REPLY_FIELDS}
    return json.dumps(kept | {"max_tokens": 1}).encode()


def pick(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


async def relay(reply: httpx.Response) -> AsyncIterator[bytes]:
    try:
        async for chunk in reply.aiter_bytes():
            yield chunk
    finally:
        await reply.aclose()  # if the client has left, this stops the generation


def make_router(prompt_url: str, decode_url: str) -> FastAPI:
    client = httpx.AsyncClient(
        timeout=httpx.Timeout(600, connect=2),
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def route(request: Request, path: str) -> Response:
        path, body = f"/{path}", await request.body()
        headers = pick(request.headers, REQUEST_HEADERS)
        if path in SPLIT_PATHS and (first := prompt_only(body)):
            try:
                answer = await client.post(prompt_url + path, content=first, headers=headers)
                answer.raise_for_status()
            except httpx.HTTPError as error:
                logger.warning("The decode server computes this prompt itself: %r", error)
        second = client.build_request(
            request.method, decode_url + path, content=body, headers=headers
        )
        try:
            reply = await client.send(second, stream=True)
        except httpx.HTTPError as error:
            message = f"The decode server does not answer: {error!r}"
            return JSONResponse({"error": {"message": message, "type": "server_error"}}, 502)
        return StreamingResponse(
            relay(reply), reply.status_code, pick(reply.headers, REPLY_HEADERS)
        )

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="Route between a prompt and a decode server.")
    parser.add_argument("--prompt", required=True, help="the URL of the kv_producer")
    parser.add_argument("--decode", required=True, help="the URL of the kv_consumer")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    router = make_router(args.prompt.rstrip("/"), args.decode.rstrip("/"))
    uvicorn.run(router, host=args.host, port=args.port)


if __name__ == "__main__":
    main()
