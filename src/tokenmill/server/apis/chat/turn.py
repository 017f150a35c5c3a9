"""The one chat path: a chat request goes in, and typed events come out.

Chat completions, responses and Anthropic's messages differ only in how they write both ends.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.events import Event, Reasoning
from tokenmill.frontend.chat.plan import NamedTool, ReplyPlan, ToolChoice
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.types.outputs import CompletionOutput, PositionLogprobs
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.structured import StructuredOutputsParams
from tokenmill.server.apis.chat.schema import (
    AllowedToolsChoice,
    ChatRequest,
    ChatTool,
    ConversationFields,
    FinishReason,
    NamedToolChoice,
)
from tokenmill.server.apis.common.served import ServedModel, TokenCounts, finish_reason
from tokenmill.server.http.errors import field_names


@dataclass(slots=True)
class Progress:
    """What one choice has added. Without `stream`, each choice has one, with its whole reply."""

    output: CompletionOutput
    events: list[Event]
    finish_reason: FinishReason | None


class ChatTurn:
    """A checked request. Nothing runs until `progress` is iterated."""

    def __init__(self, served: ServedModel, request: PreparedRequest, plan: ReplyPlan) -> None:
        self.request = request
        self.model = request.lora_request.name if request.lora_request else served.names[0]
        self.counts = TokenCounts(len(request.prompt_token_ids))
        self.prompt_logprobs: Sequence[PositionLogprobs | None] = ()
        """Known, like the cached tokens, from the first progress on."""
        self._llm = served.llm
        self._plan = plan

    @classmethod
    async def prepare(cls, served: ServedModel, body: ChatRequest) -> "ChatTurn":
        adapter = served.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = body.max_completion_tokens
        params = body.sampling_params(served.llm, body.max_tokens if limit is None else limit)
        params.logprobs = body.top_logprobs if body.logprobs else None
        form_field, form = body.reply_form()
        with (
            field_names(logprobs="top_logprobs", structured_outputs=form_field or "tools"),
            served.llm.reserve(params.n) as places,
        ):
            plan = await asyncio.to_thread(plan_reply, served, body, form, body.parallel_tool_calls)
            params.structured_outputs = plan.structured_outputs
            request = await served.llm.prepare(
                chat_prompt(body, plan, body.cache_salt),
                params,
                lora_request=adapter,
                priority=body.priority,
                add_special_tokens=body.add_special_tokens,
                shown_token_ids=plan.marker_token_ids,
                places=places,
            )
        return cls(served, request, plan)

    async def progress(self) -> AsyncGenerator[Progress, None]:
        prompt = self.request.prompt_token_ids
        parsers = [self._plan.parser(prompt) for _ in range(self.request.params.n)]
        async with aclosing(self._llm.stream(self.request)) as outputs:
            async for output in outputs:
                self.counts.cached = output.num_cached_tokens
                self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
                for choice in output.outputs:
                    self.counts.generated += len(choice.token_ids)
                    parser, reason = parsers[choice.index], finish_reason(choice)
                    events = parser.feed(choice.text, last=reason is not None)
                    yield Progress(choice, events, reason and parser.finish_reason(reason))

    def count_reasoning(self, token_ids: Sequence[int]) -> int:
        """How many of a reply's tokens it takes to reach the end of its reasoning."""
        prompt = self.request.prompt_token_ids
        parser = self._plan.parser(prompt)
        detokenizer = self._llm.tokenizer.detokenizer(prompt, skip_special_tokens=False)
        count = 0
        for position, token_id in enumerate(token_ids, 1):
            for event in parser.feed(detokenizer.push(token_id), last=position == len(token_ids)):
                if not isinstance(event, Reasoning):
                    return count
                count = position
        return count


def plan_reply(
    served: ServedModel,
    body: ConversationFields,
    form: StructuredOutputsParams | None = None,
    parallel_tool_calls: bool = True,
) -> ReplyPlan:
    tools, choice = _tools_and_choice(body)
    return served.reply_format.plan(
        [message.as_json() for message in body.messages],
        [tool.as_json() for tool in tools],
        choice,
        parallel_tool_calls,
        form,
    )


def chat_prompt(
    body: ConversationFields, plan: ReplyPlan, cache_salt: str | None = None
) -> ChatPrompt:
    opens_turn = body.add_generation_prompt
    effort: dict[str, object] = {}
    if body.reasoning_effort is not None:
        effort["reasoning_effort"] = body.reasoning_effort
        effort["enable_thinking"] = body.reasoning_effort != "none"
    return ChatPrompt(
        plan.messages,
        tools=plan.tools,
        documents=body.documents,
        add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs={**effort, **(body.chat_template_kwargs or {})},
        cache_salt=cache_salt,
    )


async def prompt_token_ids(served: ServedModel, body: ConversationFields) -> list[int]:
    """The ids that a chat request with these fields would run on, however many they are."""
    with served.llm.reserve(1):
        plan = await asyncio.to_thread(plan_reply, served, body)
        prompt = chat_prompt(body, plan)
        return await served.llm.tokenize(prompt, add_special_tokens=body.add_special_tokens)


def _tools_and_choice(body: ConversationFields) -> tuple[list[ChatTool], ToolChoice]:
    tools, choice = body.tools or [], body.tool_choice
    if isinstance(choice, NamedToolChoice):
        return tools, NamedTool(choice.function.name)
    if not isinstance(choice, AllowedToolsChoice):
        return tools, choice
    allowed = {tool.function.name for tool in choice.allowed_tools.tools}
    if unknown := allowed - {tool.function.name for tool in tools}:
        raise InvalidRequestError(
            f"tool_choice names {min(unknown)!r}, which is not among the tools", "tool_choice"
        )
    return [tool for tool in tools if tool.function.name in allowed], choice.allowed_tools.mode
