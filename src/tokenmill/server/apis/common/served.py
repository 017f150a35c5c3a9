"""The model behind the routes, with its names and adapters; usage counts and finish reasons."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import Depends, Request

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError, EngineStoppedError, InvalidRequestError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.chat.plan import unknown_parsers
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.types.outputs import CompletionOutput
from tokenmill.lora.request import LoRARequest
from tokenmill.server.apis.common.openai import ChoiceFields, Envelope, Usage
from tokenmill.server.http.context import request_id
from tokenmill.server.http.errors import ApiError
from tokenmill.server.http.middleware import until_replied
from tokenmill.server.lora_modules import read_lora_modules
from tokenmill.server.options import ServerOptions

if TYPE_CHECKING:
    from tokenmill.server.apis.common.listing import ListedModel, Models


@dataclass(frozen=True)
class ServedModel:
    llm: AsyncLLM
    names: Sequence[str]
    """Requests may use any of them; replies carry the first."""
    options: ServerOptions
    created: int = field(default_factory=lambda: int(time.time()))
    adapters: dict[str, LoRARequest] = field(default_factory=dict)
    """Further names for `model`."""

    def check_name(self, requested: str | None) -> LoRARequest | None:
        """The adapter that a request's `model` names, or None for the model itself."""
        adapter = self.adapters.get(requested or "")
        if requested and requested not in self.names and adapter is None:
            raise unknown_model(requested, [*self.names, *self.adapters])
        return adapter

    def reply_name(self, requested: str | None) -> str:
        """For a name that has passed `check_name`. Its adapter may have been unloaded since."""
        return requested if requested and requested not in self.names else self.names[0]

    async def load_adapter(self, adapter: LoRARequest) -> None:
        """Read and check it, then give it its name. A refusal changes nothing."""
        if adapter.name in self.names:
            raise InvalidRequestError(f"{adapter.name!r} is a name of the base model", "lora_name")
        await self.llm.add_lora(replace(adapter, load_inplace=True))
        self.adapters[adapter.name] = adapter

    def envelope(self, prefix: str, body: ChoiceFields, request: PreparedRequest) -> Envelope:
        return {
            "id": prefix + (body.request_id or request_id()),
            "created": int(time.time()),
            "model": self.reply_name(body.model),
            "system_fingerprint": self.llm.fingerprint_of(request),
        }


def unknown_model(requested: str, names: Sequence[str]) -> ApiError:
    message = (
        f"The model {requested[:200]!r} does not exist; "
        f"this server has {', '.join(map(repr, names[:20]))}"
    )
    return ApiError(404, message, "model", "model_not_found")


def check_serving(args: EngineArgs, options: ServerOptions) -> None:
    """Refuse what `serve_model` would, before the model has loaded."""
    for _, complaint in unknown_parsers(options.tool_call_parser, options.reasoning_parser):
        raise ConfigError(complaint)
    if (options.lora_modules or options.allow_runtime_lora_updating) and not args.enable_lora:
        raise ConfigError("--lora-modules and --allow-runtime-lora-updating need --enable-lora")


def serve_model(llm: AsyncLLM, options: ServerOptions) -> ServedModel:
    """Reads the adapters, so call it outside of an event loop."""
    served = ServedModel(llm, options.served_model_name or (llm.args.model,), options)
    for adapter in read_lora_modules(options.lora_modules):
        asyncio.run(served.load_adapter(adapter))
    return served


def requested_model(request: Request) -> "ListedModel":
    """By the body's `model`, which a route's class leaves in the state, or else by the query's."""
    models: Models = request.app.state.models
    name = getattr(request.state, "model", None)
    if not name and request.scope["query_string"]:
        name = request.query_params.get("model")
    return models.find(name)


async def _served(request: Request) -> ServedModel:
    return await until_replied(request, requested_model(request).hold())


Served = Annotated[ServedModel, Depends(_served)]
"""The request's model. It is loaded if need be, and held until the reply has been sent."""


async def _pinned(request: Request) -> ServedModel:
    if not (model := requested_model(request)).pinned:
        message = f"{model.names[0]!r} would lose this when it is unloaded; give it `pinned: true`"
        raise InvalidRequestError(message, "model")
    return await _served(request)


Pinned = Annotated[ServedModel, Depends(_pinned)]
"""`Served`, for a route that changes the model's state."""


@dataclass(slots=True)
class TokenCounts:
    """Of one HTTP request, so far."""

    prompt: int
    cached: int = 0
    generated: int = 0

    def usage(self) -> Usage:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }


def finish_reason(choice: CompletionOutput) -> Literal["stop", "length"] | None:
    """The APIs have no finish reason for a failed or aborted reply, so those raise."""
    match choice.finish_reason:
        case "error" if choice.retryable:
            raise EngineStoppedError(f"the reply could not go on: {choice.stop_reason}")
        case "error":
            raise InvalidRequestError(f"the reply could not go on: {choice.stop_reason}")
        case "abort":
            raise EngineStoppedError("the request was aborted")
        case reason:
            return reason
