"""vLLM's `/tokenize` and `/detokenize`."""

import asyncio
import functools

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.prompts import checked_token_ids
from tokenmill.server.apis.chat.job import prompt_token_ids
from tokenmill.server.apis.chat.schema import ChatMessage, ConversationFields
from tokenmill.server.apis.common.served import Served
from tokenmill.server.apis.common.wire import RequestModel, TokenId
from tokenmill.server.http.offload import offload_if_many_tokens
from tokenmill.server.http.transport import JsonRoute, documented, json_response

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(ConversationFields):
    model: str | None = None
    """Whose tokenizer to use. By default, the model that is served."""
    prompt: str | None = None
    """Text to tokenize, in place of `messages`. Special tokens are added to it by default."""
    messages: list[ChatMessage] = Field(default_factory=list)
    """A conversation to tokenize, as a chat would run it."""
    return_token_strs: bool = False
    """Add each token's name in the vocabulary."""


class Tokens(TypedDict):
    count: int
    """The number of tokens."""
    max_model_len: int
    """The model's context, in tokens."""
    tokens: list[int]
    """Their ids."""
    token_strs: list[str | None] | None
    """Their names in the vocabulary, with `return_token_strs`."""


class DetokenizeRequest(RequestModel):
    model: str | None = None
    """Whose tokenizer to use. By default, the model that is served."""
    tokens: list[TokenId]
    """The ids to turn into text."""


class Text(TypedDict):
    prompt: str
    """The text of the tokens."""


@router.post("/tokenize", responses=documented(Tokens))
async def tokenize(body: TokenizeRequest, served: Served) -> Response:
    """The token ids that a completion or a chat would run on."""
    served.check_name(body.model)
    llm = served.llm
    if (body.prompt is not None) == bool(body.messages):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    if body.prompt is None:
        tokens = await prompt_token_ids(served, body)
    else:
        special = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
        with llm.reserve(1):
            tokens = await llm.tokenize(body.prompt, add_special_tokens=special)
    # Cached, so that a token's occurrences share one string.
    strings, to_string = None, functools.cache(llm.tokenizer.backend_tokenizer.id_to_token)
    if body.return_token_strs:
        strings = await offload_if_many_tokens(
            len(tokens), lambda: [to_string(id_) for id_ in tokens]
        )
    limit = llm.model_config.max_model_len
    return json_response(
        Tokens(count=len(tokens), max_model_len=limit, tokens=tokens, token_strs=strings)
    )


@router.post("/detokenize", responses=documented(Text))
async def detokenize(body: DetokenizeRequest, served: Served) -> Response:
    """The text of token ids, special tokens included."""
    served.check_name(body.model)
    llm = served.llm

    def decode() -> str:
        vocab_size = max(llm.model_config.vocab_size, len(llm.tokenizer))
        return llm.tokenizer.decode(checked_token_ids(body.tokens, vocab_size, "tokens"))

    with llm.reserve(1):
        return json_response(Text(prompt=await asyncio.to_thread(decode)))
