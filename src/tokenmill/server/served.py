"""The model behind the routes, and what every API needs to know of a reply."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from fastapi import Depends, Request

from tokenmill.errors import EngineStoppedError, InvalidRequestError
from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.frontend.outputs import CompletionOutput
from tokenmill.frontend.parsers.plan import ReplyFormat
from tokenmill.server.errors import ApiError
from tokenmill.server.schemas.base import new_id
from tokenmill.server.schemas.openai import ChoiceFields, Envelope, Usage


@dataclass(frozen=True)
class ServedModel:
    llm: AsyncLLM
    names: Sequence[str]
    """Requests may use any of them; replies carry the first."""
    reply_format: ReplyFormat
    created: int = field(default_factory=lambda: int(time.time()))

    def check_name(self, requested: str | None) -> None:
        if requested and requested not in self.names:
            message = (
                f"The model {requested[:200]!r} does not exist; "
                f"this server has {', '.join(map(repr, self.names))}"
            )
            raise ApiError(404, message, "model", "model_not_found")

    def envelope(self, prefix: str, body: ChoiceFields) -> Envelope:
        return {
            "id": prefix + body.request_id if body.request_id else new_id(prefix),
            "created": int(time.time()),
            "model": self.names[0],
            "system_fingerprint": self.llm.fingerprint,
        }


async def _served(request: Request) -> ServedModel:
    served: ServedModel = request.app.state.served
    return served


Served = Annotated[ServedModel, Depends(_served)]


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
    """The APIs have no reason for a reply that failed, so that is an error."""
    match choice.finish_reason:
        case "error":
            raise InvalidRequestError(f"the reply could not go on: {choice.stop_reason}")
        case "abort":
            raise EngineStoppedError("the request was aborted")
        case reason:
            return reason
