"""vLLM's routes that change the adapters. They read any path, so they exist only on request."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.lora.request import LoRARequest
from tokenmill.server.apis.common.listing import AllModels
from tokenmill.server.apis.common.served import Served
from tokenmill.server.apis.common.wire import RequestModel
from tokenmill.server.http.errors import ApiError
from tokenmill.server.http.transport import JsonRoute, documented

router = APIRouter(route_class=JsonRoute, default_response_class=PlainTextResponse)


class UnloadAdapterRequest(RequestModel):
    lora_name: str = Field(min_length=1, max_length=256)
    """The name that requests give as `model`."""

    ignored = frozenset({"lora_int_id", "load_inplace"})


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(min_length=1, max_length=4096)
    """A folder on the server's machine, or a hub name."""
    model: str | None = None
    """Its base model, if the server has several."""


@router.post("/v1/load_lora_adapter", responses=documented(None))
async def load_lora_adapter(
    body: LoadAdapterRequest, served: Served, models: AllModels
) -> Response:
    """Serve an adapter under a name, in place of any that had it. Running requests keep theirs."""
    owner = models.owner_of(body.lora_name)
    if owner and owner.adapters is not served.adapters:
        message = f"the name {body.lora_name!r} belongs to the model {owner.names[0]!r}"
        raise InvalidRequestError(message, "lora_name")
    with renamed_fields(lora_request="lora_path"):
        await served.load_adapter(LoRARequest(body.lora_name, 1, body.lora_path))
    return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} is loaded.")


@router.post("/v1/unload_lora_adapter", responses=documented(None))
async def unload_lora_adapter(body: UnloadAdapterRequest, models: AllModels) -> Response:
    """Stop serving an adapter. Running requests finish with it."""
    owner = models.owner_of(body.lora_name)
    if owner is None or owner.adapters.pop(body.lora_name, None) is None:
        message = f"No adapter is loaded as {body.lora_name!r}"
        raise ApiError(404, message, "lora_name", "model_not_found")
    return PlainTextResponse(f"Success: LoRA adapter {body.lora_name!r} is unloaded.")
