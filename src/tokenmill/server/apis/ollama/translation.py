"""Ollama's requests as those of OpenAI's API."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from tokenmill.errors import InvalidRequestError
from tokenmill.server.apis.chat.schema import ChatRequest, ChatTool, image_part
from tokenmill.server.apis.chat.translation import as_content
from tokenmill.server.apis.common.wire import FreeObject
from tokenmill.server.apis.completions.schema import CompletionRequest
from tokenmill.server.apis.ollama.schema import (
    GenerateRequest,
    OllamaInputMessage,
    Options,
    ReplyRequest,
)
from tokenmill.server.http.body import validate

FIELD_NAMES = {
    **{name: f"options.{name}" for name in Options.model_fields},
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "response_format": "format",
    "logprobs": "top_logprobs",
}
"""For errors: what Ollama calls the fields of OpenAI's API."""


def as_chat(
    body: ReplyRequest,
    name: str,
    messages: Sequence[OllamaInputMessage],
    tools: list[ChatTool] | None = None,
) -> ChatRequest:
    last, think = messages[-1], body.think
    fields = {
        **_sampling(body, name),
        "messages": list(_chat_messages(messages, not isinstance(body, GenerateRequest))),
        "tools": tools,
        "continue_final_message": last.role == "assistant" and not last.tool_calls,
        "reasoning": {"enabled": think} if isinstance(think, bool) else {"effort": think},
        "logprobs": body.logprobs,
        "top_logprobs": body.top_logprobs if body.logprobs else None,
    }
    return validate(ChatRequest, fields)


def as_completion(
    body: GenerateRequest, name: str, prompt: str | list[int], max_tokens: int
) -> CompletionRequest:
    """`max_tokens` is for a request without `num_predict`."""
    fields = _sampling(body, name)
    if fields["max_tokens"] is None:
        fields["max_tokens"] = max_tokens
    logprobs = body.top_logprobs if body.logprobs else None
    return validate(
        CompletionRequest, {**fields, "prompt": prompt, "suffix": body.suffix, "logprobs": logprobs}
    )


def _sampling(body: ReplyRequest, name: str) -> dict[str, object]:
    options, form = body.options, None
    if body.format == "json":
        form = FreeObject(type="json_object")
    elif body.format:
        form = FreeObject(type="json_schema", json_schema={"schema": body.format})
    limit = options.num_predict
    return {
        "model": name,
        "stream": True,  # A whole reply too tells when its first token came.
        **options.model_dump(include={"temperature", "top_k", "top_p", "min_p", "seed", "stop"}),
        **_penalties(options),
        "max_tokens": None if limit is None or limit < 0 else limit,
        "response_format": form,
    }


def _penalties(options: Options) -> dict[str, float | None]:
    off: dict[str, float | None] = {
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
    }
    given = options.repeat_penalty, options.presence_penalty, options.frequency_penalty
    penalties = dict(zip(off, given, strict=True))
    if options.repeat_last_n == 0:
        return off
    is_on = any(value not in (None, off[name]) for name, value in penalties.items())
    if is_on and (options.repeat_last_n or -1) > 0:
        raise InvalidRequestError(
            "options.repeat_last_n cannot be honoured: penalties see the whole text; "
            "leave it out, or send -1",
            "options.repeat_last_n",
        )
    return penalties


def _chat_messages(
    messages: Sequence[OllamaInputMessage], is_chat: bool
) -> Iterator[dict[str, object]]:
    """Templates pair results with calls by id, where Ollama's clients give a name or an order."""
    unanswered = _Calls([])
    for number, message in enumerate(messages):
        chat: dict[str, object] = {
            "role": message.role,
            "content": _content(message, f"messages[{number}]." if is_chat else ""),
            "reasoning": message.thinking or None,
        }
        if calls := message.tool_calls:
            ids = [call.id or f"c{number:05}{index:03}" for index, call in enumerate(calls)]
            pairs = list(zip(ids, calls, strict=True))
            chat["tool_calls"] = [{"id": i, "function": c.function.as_json()} for i, c in pairs]
            unanswered = _Calls([(id_, call.function.name) for id_, call in pairs])
        if message.role == "tool":
            chat["tool_call_id"], chat["name"] = unanswered.answer(message)
        yield chat


class _Calls:
    """Those of one message that have no result yet."""

    def __init__(self, ids_and_names: Sequence[tuple[str, str]]) -> None:
        self._names = dict(ids_and_names)
        self._ids = defaultdict[str | None, deque[str]](deque, {None: deque(self._names)})
        for id_, name in ids_and_names:
            self._ids[name].append(id_)

    def answer(self, result: OllamaInputMessage) -> tuple[str | None, str | None]:
        """The id and the name of the first call that fits."""
        id_, fitting = result.tool_call_id, self._ids[result.tool_name or None]
        while not id_ and fitting:
            id_ = first if (first := fitting.popleft()) in self._names else None
        return id_, self._names.pop(id_ or "", result.tool_name)


def _content(message: OllamaInputMessage, where: str) -> str | list[FreeObject]:
    images = [
        image_part(f"data:;base64,{image}", f"{where}images[{index}]")
        for index, image in enumerate(message.images)
    ]
    return as_content([*images, message.content])
