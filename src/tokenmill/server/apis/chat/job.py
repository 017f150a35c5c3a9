"""Runs a chat request for any of the three APIs, which differ only in their wire formats."""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.events import Event
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.outputs import CompletionOutput, PositionLogprobs
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.server.apis.chat.schema import ChatRequest, ConversationFields, FinishReason
from tokenmill.server.apis.common.served import ServedModel, TokenCounts, finish_reason
from tokenmill.server.http.offload import offload_if_large_body


@dataclass(slots=True)
class ChoiceUpdate:
    """What one choice has added. Without `stream`, each choice has one, with its whole reply."""

    output: CompletionOutput
    events: list[Event]
    finish_reason: FinishReason | None


class ChatJob:
    """A checked request. Nothing runs until `updates` is iterated."""

    def __init__(self, served: ServedModel, request: PreparedRequest) -> None:
        self.request = request
        self.model = request.lora_request.name if request.lora_request else served.names[0]
        self.counts = TokenCounts(len(request.prompt_token_ids))
        self.prompt_logprobs: Sequence[PositionLogprobs | None] = ()
        """Known, like the cached tokens, from the first update on."""
        self._llm = served.llm
        self._readers = [choice.reader for choice in request.choices if choice.reader]

    @classmethod
    async def prepare(
        cls, served: ServedModel, body: ChatRequest, unlisted_tools: Collection[str] = ()
    ) -> "ChatJob":
        adapter = served.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = body.max_completion_tokens
        params = body.sampling_params(served.llm, body.max_tokens if limit is None else limit)
        params.logprobs = body.top_logprobs if body.logprobs else None
        with (
            renamed_fields(logprobs="top_logprobs", structured_outputs=body.structured_field()),
            served.llm.reserve(params.n) as places,
        ):
            chat = await offload_if_large_body(lambda: _chat_prompt(served, body, unlisted_tools))
            request = await served.llm.prepare(
                replace(
                    chat, parallel_tool_calls=body.parallel_tool_calls, cache_salt=body.cache_salt
                ),
                params,
                lora_request=adapter,
                priority=body.priority,
                add_special_tokens=body.add_special_tokens,
                places=places,
            )
        return cls(served, request)

    async def updates(self) -> AsyncGenerator[ChoiceUpdate, None]:
        async with aclosing(self._llm.stream(self.request)) as outputs:
            async for output in outputs:
                self.counts.cached = output.num_cached_tokens
                self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
                for choice in output.outputs:
                    self.counts.generated += len(choice.token_ids)
                    reader, reason = self._readers[choice.index], finish_reason(choice)
                    yield ChoiceUpdate(
                        choice, reader.events, reason and reader.parser.finish_reason(reason)
                    )

    def count_reasoning(self, token_ids: Sequence[int]) -> int:
        prompt = self.request.prompt_token_ids
        detokenizer = self._llm.tokenizer.detokenizer(prompt, skip_special_tokens=False)
        return self._readers[0].count_reasoning(token_ids, detokenizer.push)


async def prompt_token_ids(
    served: ServedModel, body: ConversationFields, unlisted_tools: Collection[str] = ()
) -> list[int]:
    """The ids that a chat request with these fields would run on, however many they are."""
    with served.llm.reserve(1):
        chat = await offload_if_large_body(lambda: _chat_prompt(served, body, unlisted_tools))
        return await served.llm.tokenize(chat, add_special_tokens=body.add_special_tokens)


def _chat_prompt(
    served: ServedModel, body: ConversationFields, unlisted_tools: Collection[str]
) -> ChatPrompt:
    opens_turn, choice = body.add_generation_prompt, body.tool_choice
    effort: dict[str, object] = {}
    if body.reasoning_effort is not None:
        effort["reasoning_effort"] = body.reasoning_effort
        effort["enable_thinking"] = body.reasoning_effort != "none"
    return ChatPrompt(
        [message.as_json() for message in body.messages],
        tools=[tool.as_json() for tool in body.tools or ()],
        documents=body.documents,
        add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs={**effort, **(body.chat_template_kwargs or {})},
        tool_choice=choice if isinstance(choice, str) else choice.as_json(),
        tool_call_parser=served.options.tool_call_parser,
        reasoning_parser=served.options.reasoning_parser,
        unlisted_tools=unlisted_tools,
    )
