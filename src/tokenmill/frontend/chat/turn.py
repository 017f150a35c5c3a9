"""One turn of a chat: from a `ChatPrompt` to its prompt, its grammar and its reply's parser.

Every chat takes this path, whether it comes from `LLM`, `AsyncLLM`, a route or a batch file.
"""

import functools
import logging
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat import history
from tokenmill.frontend.chat.conversation import plain, records, template_kwargs, template_messages
from tokenmill.frontend.chat.escapes import with_escapes
from tokenmill.frontend.chat.fitting import fit, with_every_field
from tokenmill.frontend.chat.plan import (
    AllowedTools,
    NamedTool,
    ReplyFormat,
    ReplyPlan,
    ToolChoice,
    unknown_parsers,
)
from tokenmill.frontend.chat.traits import TemplateTraits, find_template
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.structured import StructuredOutputsParams, check_size
from tokenmill.grammar.work import bounded_request

logger = logging.getLogger(__name__)

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


@dataclass(frozen=True)
class ChatTurn:
    prompt: ChatPrompt
    """Ready for the chat template. Its text may hold escapes, which `Tokenizer.encode` reads."""
    structured_outputs: StructuredOutputsParams | None
    """Replaces the request's own, and may also enforce tool calls."""
    shown_token_ids: frozenset[int]
    """Special tokens that the reply's text keeps."""
    plan: ReplyPlan


class TurnPlanner:
    """Plans the chat turns of one model. Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint, args: EngineArgs) -> None:
        self._templates = checkpoint.text.chat_templates
        self._max_schema_steps = args.max_schema_steps
        self._escapes = args.escape_turn_tokens
        self._default_kwargs = template_kwargs(args.default_chat_template_kwargs)
        self._format = functools.lru_cache(16)(functools.partial(ReplyFormat, checkpoint))
        self._traits = functools.lru_cache(16)(
            lambda source: TemplateTraits(checkpoint.text, source, checkpoint.eos_token_ids)
        )
        self._warn_once = functools.lru_cache(16)(logger.warning)

    def plan(self, chat: ChatPrompt, structured: StructuredOutputsParams | None) -> ChatTurn:
        """Raises `InvalidRequestError`."""
        for name, complaint in unknown_parsers(chat.tool_call_parser, chat.reasoning_parser):
            raise InvalidRequestError(complaint, name)
        reply_format = self._format(
            chat_template=chat.chat_template,
            tool_call_parser=chat.tool_call_parser,
            reasoning_parser=chat.reasoning_parser or (structured and structured.reasoning_parser),
        )
        messages: Sequence[JsonObject] = records(chat.messages, "messages")
        if self._escapes:  # Now, while each text still has the role of its author.
            markers = self._template(chat).turn_tokens.union(reply_format.call_format.escaped)
            messages = with_escapes(messages, markers)
        if not chat.reply_options():
            prompt = self._fitted(replace(chat, messages=messages), reply_format)
            return ChatTurn(prompt, structured, frozenset(), self._parse_only(reply_format, chat))
        if not isinstance(chat.parallel_tool_calls, bool | None):
            message = "parallel_tool_calls must be true or false"
            raise InvalidRequestError(message, "parallel_tool_calls")
        tools, choice = _tools(chat, _FUNCTION_KEYS), _choice(chat.tool_choice)
        parallel = chat.parallel_tool_calls is not False
        listed = [tool for tool in tools if _name(tool) not in chat.unlisted_tools]
        with bounded_request(self._max_schema_steps):
            plan = reply_format.plan(messages, tools, choice, parallel, structured, listed)
        prompt = replace(
            chat,
            messages=plan.messages,
            tools=plan.tools,
            tool_choice=None,
            parallel_tool_calls=None,
            tool_call_parser=None,
            reasoning_parser=None,
        )
        prompt = self._fitted(prompt, reply_format)
        return ChatTurn(prompt, plan.structured_outputs, plan.marker_token_ids, plan)

    def _template(self, chat: ChatPrompt) -> TemplateTraits:
        source = find_template(self._templates, chat.chat_template, tools=bool(chat.tools))
        return self._traits(source or "")  # Rendering reports that there is none.

    def _fitted(self, chat: ChatPrompt, reply_format: ReplyFormat) -> ChatPrompt:
        """With the variables that the template reads, and tools and messages that it shows."""
        template = self._template(chat)
        given = template.with_own_switch(template_kwargs(chat.chat_template_kwargs))
        for name, default in template.with_own_switch(self._default_kwargs).items():
            if given.get(name) is None:
                given[name] = default
        reasoning = reply_format.reasoning
        chat = replace(
            chat, chat_template_kwargs=reasoning.variables(given) if reasoning else given
        )
        if chat.tools and not template.takes_tools(chat):
            chat = replace(chat, tools=list(map(with_every_field, records(chat.tools, "tools"))))
        normalized = template_messages(chat.messages, template.source)
        messages = fit(
            reply_format.arranged(normalized),
            functools.partial(template.render, chat=chat),
            reply_format.call_format,
            continued=chat.continue_final_message,
        )
        if reasoning and any("reasoning_content" in message for message in messages):
            if template.keeps_reasoning_in_content(reasoning, messages[0], chat):
                messages = history.with_reasoning_as_text(messages, reasoning)
            elif any(padding := template.reasoning_padding(reasoning)):
                messages = history.without_padding(messages, *padding)
        return chat if messages is normalized else replace(chat, messages=messages)

    def _parse_only(self, reply_format: ReplyFormat, chat: ChatPrompt) -> ReplyPlan:
        """Tools may then have any form that the template takes, so none is refused."""
        if chat.tools and not reply_format.reads_tools:
            self._warn_once("The chat template ignores tools; pass tool_choice='auto' to show them")
        try:
            return reply_format.plan((), _tools(chat, ("name", "parameters")))
        except InvalidRequestError as error:
            self._warn_once("Tool calls will not be parsed: %s", str(error))
            return reply_format.plan(())


def _tools(chat: ChatPrompt, keys: Sequence[str]) -> list[JsonObject]:
    """With only these keys of each function, in this order, since templates print them."""
    check_size(chat.tools, "tools")
    tools: list[JsonObject] = []
    for tool in records(chat.tools or (), "tools"):
        if isinstance(function := tool.get("function"), Mapping):
            function = {key: function[key] for key in keys if function.get(key) is not None}
        tools.append({"type": tool.get("type") or "function", "function": function})
    return tools


def _choice(tool_choice: object) -> ToolChoice:
    """Reads OpenAI's forms of `tool_choice`."""
    match choice := plain(tool_choice, "tool_choice"):
        case None | "auto":
            return "auto"
        case "none":
            return "none"
        case "required":
            return "required"
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            return AllowedTools(frozenset(map(_name, allowed)), required=mode == "required")
        case {"function": {"name": str(name)}}:
            return NamedTool(name)
    raise InvalidRequestError(
        "tool_choice must be 'none', 'auto', 'required' or "
        f"{{'type': 'function', 'function': {{'name': ...}}}}, got {reprlib.repr(choice)}",
        "tool_choice",
    )


def _name(tool: Json) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    return str(function.get("name")) if isinstance(function, Mapping) else ""
