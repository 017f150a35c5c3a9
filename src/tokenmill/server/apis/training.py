"""vLLM's routes for a trainer. They stop replies and read any path, so they exist on request."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.frontend.live.lifecycle import PauseMode, WakeTag
from tokenmill.server.apis.common.served import Pinned, Served
from tokenmill.server.apis.common.wire import RequestModel
from tokenmill.server.http.body import parse_json, read_body, validate
from tokenmill.server.http.errors import ApiError
from tokenmill.server.http.transport import JsonRoute, documented, json_response

router = APIRouter(route_class=JsonRoute, responses=documented(None))
bodiless_router = APIRouter(responses=documented(None))

_Mode = Annotated[
    PauseMode, Query(description="End unfinished requests, await them, or hold them.")
]
_Level = Annotated[int, Query(description="0 only pauses; 1 frees the caches; 2 the weights too.")]
_Tags = Annotated[list[WakeTag] | None, Query(description="What to take back. By default, all.")]
_ClearCache = Annotated[bool, Query(description="Also forget every cached prefix.")]
_ResetRunning = Annotated[bool, Query(description="Have running requests recompute their caches.")]


class UpdateInfo(RequestModel):
    model: str = Field(min_length=1, max_length=4096)
    """A checkpoint or a safetensors file on the server's machine, or a hub name."""
    revision: str | None = Field(None, max_length=256)
    """A branch, tag or commit of a hub name."""


class FinishRequest(RequestModel):
    weight_version: str | None = Field(None, max_length=256)
    """The label of the new weights, which replies then carry."""


class UpdateRequest(FinishRequest):
    update_info: UpdateInfo
    """Where the new weights are."""


class VersionRequest(RequestModel):
    new_version: str = Field(max_length=256)
    """The label that replies carry from now on."""


@router.post("/update_weights")
async def update_weights(body: UpdateRequest, served: Pinned) -> Response:
    """Replace some or all weights in place. Running requests go on with the new ones."""
    info = body.update_info
    with _refusing():
        await served.llm.update_weights(
            info.model, revision=info.revision, weight_version=body.weight_version
        )
    return json_response({"message": "Weights updated"})


@bodiless_router.post("/start_weight_update")
async def start_weight_update(served: Pinned) -> Response:
    """Run no request until `/finish_weight_update`."""
    await served.llm.start_weight_update()
    return json_response({"message": "Weight update started"})


@bodiless_router.post("/finish_weight_update")
async def finish_weight_update(request: Request, served: Pinned) -> Response:
    """End a series of updates. A body is optional, and may give a `weight_version`."""
    data = await read_body(request, served.options.max_body_bytes)
    body = validate(FinishRequest, parse_json(data or b"{}"))
    await served.llm.finish_weight_update(body.weight_version)
    return json_response({"message": "Weight update finished"})


@router.post("/update_weight_version")
async def update_weight_version(body: VersionRequest, served: Pinned) -> Response:
    """Give the current weights another label."""
    await served.llm.update_weight_version(body.new_version)
    return json_response({"success": True, "new_version": body.new_version})


@bodiless_router.get("/weight_info")
async def weight_info(served: Pinned) -> Response:
    """The label of the current weights."""
    return json_response({"weight_version": await served.llm.get_weight_version()})


@bodiless_router.post("/sleep")
async def sleep(served: Pinned, level: _Level = 1, mode: _Mode = "abort") -> Response:
    """Pause; at level 1 give back the caches too, and at level 2 also discard the weights."""
    with _refusing():
        await served.llm.sleep(level, mode)
    return json_response({"status": "sleeping", "level": level})


@bodiless_router.post("/release_kv_cache_memory")
async def release_kv_cache_memory(served: Pinned) -> Response:
    """While paused: give back only the caches."""
    with _refusing():
        await served.llm.release_kv_cache_memory()
    return json_response({"status": "kv_cache_released"})


@bodiless_router.post("/wake_up")
async def wake_up(served: Pinned, tags: _Tags = None) -> Response:
    """Take back the memory that `tags` name, or all."""
    with _refusing():
        is_awake = await served.llm.wake_up(tags)
    return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})


@bodiless_router.get("/is_sleeping")
async def is_sleeping(served: Pinned) -> Response:
    """True from `/sleep` until all the memory is back."""
    return json_response({"is_sleeping": await served.llm.is_sleeping()})


@bodiless_router.post("/pause")
async def pause(served: Pinned, mode: _Mode = "abort", clear_cache: _ClearCache = True) -> Response:
    """After `abort` and `wait`, new requests get a 503. `keep` holds old and new ones."""
    await served.llm.pause_generation(mode=mode, clear_cache=clear_cache)
    return json_response({"status": "paused"})


@bodiless_router.post("/resume")
async def resume(served: Pinned) -> Response:
    """End a pause."""
    await served.llm.resume_generation()
    return json_response({"status": "resumed"})


@bodiless_router.get("/is_paused")
async def is_paused(served: Pinned) -> Response:
    """True from `/pause` or `/sleep` until its end."""
    return json_response({"is_paused": await served.llm.is_paused()})


@bodiless_router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    served: Served, reset_running_requests: _ResetRunning = False
) -> Response:
    """Forget every cached prefix. An update does so by itself."""
    return json_response({"success": await served.llm.reset_prefix_cache(reset_running_requests)})


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ConfigError) as error:
        raise ApiError(400, str(error)) from error
