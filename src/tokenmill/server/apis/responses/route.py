"""OpenAI's `/v1/responses`, as a translation onto the chat path, and the stored responses."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response
from pydantic_core import from_json

from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.server.apis.chat.job import ChatJob, prompt_token_ids
from tokenmill.server.apis.chat.schema import ChatRequest, ConversationFields
from tokenmill.server.apis.chat.translation import forget_reasoning
from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.apis.common.wire import FreeObject
from tokenmill.server.apis.responses.conversation import chat_messages
from tokenmill.server.apis.responses.items import Item, ItemReference, MessageItem
from tokenmill.server.apis.responses.schema import (
    DeletedResponse,
    InputTokensRequest,
    ItemList,
    ItemsQuery,
    ResponseInputTokens,
    ResponseObject,
    ResponsesRequest,
    RetrievalQuery,
)
from tokenmill.server.apis.responses.store import ResponseStore, decode_item, encode_items
from tokenmill.server.apis.responses.tools import Toolbox, chat_choice
from tokenmill.server.apis.responses.writer import ResponseWriter
from tokenmill.server.http.body import has_excess_text, validate
from tokenmill.server.http.errors import ApiError
from tokenmill.server.http.offload import body_bytes, offload_if_large_body
from tokenmill.server.http.transport import JsonRoute, documented, json_response

router = APIRouter(route_class=JsonRoute)
bodiless_router = APIRouter()


async def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store


Store = Annotated[ResponseStore, Depends(_store)]
_ResponseId = Annotated[str, Path(description="The `id` of a stored response.")]


@router.post(
    "/v1/responses",
    responses=documented(ResponseObject, events="from `response.created` to `response.completed`."),
)
async def create_response(body: ResponsesRequest, served: Served, store: Store) -> Response:
    """Reply to a conversation, with text or tool calls."""
    items, toolbox = await _read_conversation(body, served, store)
    is_stored = body.store and store.capacity > 0
    encoded = await offload_if_large_body(lambda: encode_items(items)) if is_stored else {}
    with renamed_fields(
        messages="input", max_tokens="max_output_tokens", response_format="text.format"
    ):
        chat = await offload_if_large_body(
            lambda: _as_chat(body, _conversation_fields(body, items, toolbox, served))
        )
        job = await ChatJob.prepare(served, chat, toolbox.offered.unlisted)

    def on_finish(response: ResponseObject) -> None:
        if is_stored:
            store.add(response, encoded)

    writer = ResponseWriter(body, job, toolbox.callees, on_finish)
    return await writer.respond(stream=body.stream)


@router.post("/v1/responses/input_tokens", responses=documented(ResponseInputTokens))
async def count_input_tokens(body: InputTokensRequest, served: Served, store: Store) -> Response:
    """The length of the prompt that `/v1/responses` would run."""
    served.check_name(body.model)
    items, toolbox = await _read_conversation(body, served, store)
    with renamed_fields(messages="input"):
        fields = await offload_if_large_body(
            lambda: ConversationFields.model_validate(
                _conversation_fields(body, items, toolbox, served)
            )
        )
        count = len(await prompt_token_ids(served, fields, toolbox.offered.unlisted))
    return json_response(ResponseInputTokens(object="response.input_tokens", input_tokens=count))


@bodiless_router.get("/v1/responses", include_in_schema=False)
async def decline_websocket() -> Response:
    """Codex tries a WebSocket first. After this status it uses HTTP at once, with no retries."""
    raise ApiError(426, "WebSockets are not supported; POST the request")


@bodiless_router.get("/v1/responses/{response_id}", responses=documented(ResponseObject))
async def retrieve_response(response_id: _ResponseId, request: Request, store: Store) -> Response:
    """A stored response, as it was when it finished."""
    validate(RetrievalQuery, dict(request.query_params))
    return Response(store.get(response_id).body, media_type="application/json")


@bodiless_router.get("/v1/responses/{response_id}/input_items", responses=documented(ItemList))
async def list_input_items(response_id: _ResponseId, request: Request, store: Store) -> Response:
    """A page of the conversation that a stored response answered, earlier responses included.

    The query takes `order` (`desc` or `asc`), `limit` (20, at most 100) and `after` (an item's id).
    """
    query, items = validate(ItemsQuery, dict(request.query_params)), store.get(response_id).input
    ids = list(items)[:: 1 if query.order == "asc" else -1]
    if query.after is not None:
        if query.after not in items:
            raise ApiError(404, f"The response has no input item {query.after[:100]!r}", "after")
        ids = ids[ids.index(query.after) + 1 :]
    page = ids[: query.limit]
    return json_response(
        ItemList(
            object="list",
            data=[from_json(items[item_id]) for item_id in page],
            first_id=page[0] if page else None,
            last_id=page[-1] if page else None,
            has_more=len(ids) > len(page),
        )
    )


@bodiless_router.delete("/v1/responses/{response_id}", responses=documented(DeletedResponse))
async def delete_response(response_id: _ResponseId, store: Store) -> Response:
    """Forget a stored response. Those that continued it keep their copies of its items."""
    store.delete(response_id)
    return json_response(DeletedResponse(id=response_id, object="response", deleted=True))


async def _read_conversation(
    body: InputTokensRequest, served: ServedModel, store: ResponseStore
) -> tuple[list[Item], Toolbox]:
    """What the request takes from the store counts as part of its body."""
    items: list[Item | bytes] = []
    if body.previous_response_id is not None:
        items += store.conversation(body.previous_response_id)
    if isinstance(body.input, str):
        items.append(MessageItem(role="user", content=body.input))
    else:
        items += [
            store.output_item(item.id) if isinstance(item, ItemReference) else item
            for item in body.input
        ]
    body_bytes.set(body_bytes.get() + sum(len(item) for item in items if isinstance(item, bytes)))
    size, limit = body_bytes.get(), served.options.max_body_bytes
    message = f"With its stored items, the body has more than {limit} bytes (--max-body-bytes)"
    if size > limit + (extra := served.options.max_body_image_bytes):
        raise ApiError(413, f"{message} and {extra} for images (--max-body-image-bytes)", "input")

    def decode() -> tuple[list[Item], Toolbox]:
        decoded = [decode_item(item) if isinstance(item, bytes) else item for item in items]
        if size > limit and has_excess_text([item.as_json() for item in decoded], size, limit):
            raise ApiError(413, message, "input")
        return decoded, Toolbox(body.tools)

    return await offload_if_large_body(decode)


def _as_chat(body: ResponsesRequest, conversation: FreeObject) -> ChatRequest:
    form = body.text.format.as_json()
    if form["type"] == "json_schema":
        form = {"type": "json_schema", "json_schema": {"schema": form["schema"]}}
    return ChatRequest.model_validate(
        {
            **body.sampling_fields(),
            **conversation,
            "max_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "response_format": form,
        }
    )


def _conversation_fields(
    body: InputTokensRequest, items: list[Item], toolbox: Toolbox, served: ServedModel
) -> FreeObject:
    num_earlier = len(items) - (1 if isinstance(body.input, str) else len(body.input))
    messages = list(chat_messages(items, toolbox, num_earlier, served.llm.takes_images))
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    if body.reasoning.context == "current_turn":
        forget_reasoning(messages, kept_turns=1)
    return {
        "messages": messages,
        "tools": toolbox.offered.for_chat(),
        "tool_choice": chat_choice(body.tool_choice),
        "reasoning_effort": body.reasoning.effort,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
