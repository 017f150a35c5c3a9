"""How a model's tool call and reasoning formats shape a chat's messages, grammar and parser."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config.json import JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat import history
from tokenmill.frontend.chat.parsers.formats import TOOL_FORMATS, tool_format
from tokenmill.frontend.chat.parsers.harmony import Harmony, HarmonyParser
from tokenmill.frontend.chat.parsers.reply import CallSyntax, ReplyParser
from tokenmill.frontend.chat.parsers.sections import DeepSeekV31
from tokenmill.frontend.chat.parsers.tools import Tool, read_tools
from tokenmill.frontend.chat.traits import find_template, reads_variable
from tokenmill.frontend.types.reasoning import (
    HARMONY,
    REASONING_FORMATS,
    control_tokens,
    reasoning_format,
)
from tokenmill.frontend.types.structured import (
    StructuredOutputsParams,
    ToolGrammar,
    check_size,
    lark_expression,
)
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.lark import LarkWriter, one_of


@dataclass(frozen=True)
class NamedTool:
    name: str


@dataclass(frozen=True)
class AllowedTools:
    """Only these may be called. The prompt still lists all, so that it stays in the cache."""

    names: frozenset[str]
    required: bool


ToolChoice: TypeAlias = Literal["none", "auto", "required"] | NamedTool | AllowedTools


@dataclass(frozen=True)
class ReplyPlan:
    """How to run one chat request."""

    messages: Sequence[JsonObject]
    """For the chat template, in place of the request's."""
    tools: Sequence[JsonObject] | None
    """For the chat template, in place of the request's."""
    structured_outputs: StructuredOutputsParams | None
    """For the sampling parameters, in place of the response format."""
    marker_token_ids: frozenset[int]
    """Special tokens that the parser must see."""
    parser: Callable[[Sequence[int]], ReplyParser]
    """Makes a parser for one choice. The prompt's ids tell if the reply starts inside reasoning."""
    reasoning_parser: str
    """The name of the reasoning's format, or `none`."""


def unknown_parsers(tool_calls: str | None, reasoning: str | None) -> Iterator[tuple[str, str]]:
    """Yield (option, complaint) for each of the two parsers' names that is not known."""
    for option, name, known in (
        ("tool_call_parser", tool_calls, TOOL_FORMATS),
        ("reasoning_parser", reasoning, REASONING_FORMATS),
    ):
        if name not in (None, "", *known):
            yield option, f"{option} must be one of {', '.join(known)}, got {name!r}"


class ReplyFormat:
    """How one model writes reasoning and tool calls: as its chat template shows, or as named."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """The parsers' names must be known. `chat_template` is as in a `ChatPrompt`."""
        templates = checkpoint.text.chat_templates
        default = find_template(templates, chat_template, tools=False) or ""
        self._template = find_template(templates, chat_template, tools=True) or ""
        self._tokenizer = checkpoint.text.tokenizer
        self._known_format = tool_format(tool_call_parser or None, self._template)
        self.reasoning = reasoning_format(reasoning_parser, default)
        if not tool_call_parser and self._is_borrowed():
            self._known_format = None
        fallback = TOOL_FORMATS["openai" if self.reasoning is HARMONY else "hermes"]
        self.call_format = self._known_format or fallback

    def _is_borrowed(self) -> bool:
        """R1's distillations have DeepSeek's template, but neither its tokens nor its calls."""
        found = self._known_format
        if not isinstance(found, DeepSeekV31) or self.reads_tools:
            return False
        return self._tokenizer.token_to_id(found.openers[0]) is None

    def plan(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        response_format: StructuredOutputsParams | None = None,
        listed_tools: Sequence[JsonObject] = (),
    ) -> ReplyPlan:
        """Messages and tools are in the form of OpenAI's chat API. Raises `InvalidRequestError`.

        If there are `listed_tools`, the prompt lists only those, though all `tools` can be called.
        """
        check_size(tools, "tools")
        choice, known = tool_choice or "auto", read_tools(tools or ())
        allowed = known
        if isinstance(choice, AllowedTools):
            allowed = _only(known, choice.names)
            choice = "required" if choice.required else "auto"
        offered = self._offered(allowed, choice)
        structured, syntax = response_format, None
        markers = [*self.reasoning.markers] if self.reasoning else []
        if offered:
            self._check_formats_agree()
            start = self.call_format.bare_start
            syntax = CallSyntax(self.call_format, offered, tuple(start))
            markers += [*self.call_format.openers, *self.call_format.other_markers]
            strict = any(tool.strict for tool in offered.values())
            narrowed = len(offered) < len(known)
            if choice != "auto" or strict or narrowed or not parallel_tool_calls or response_format:
                structured, syntax = self._enforce(
                    offered, choice, parallel_tool_calls, response_format
                )
        name = self.reasoning.name if self.reasoning else "none"
        if structured is not None:
            structured = replace(structured, reasoning_parser=name)
        listed = listed_tools or tools
        return ReplyPlan(
            self._messages(messages, listed if offered else None),
            listed if listed and self.reads_tools else None,
            structured,
            frozenset(self._special_tokens[m] for m in markers if m in self._special_tokens),
            functools.partial(self._parser, syntax, structured is not None),
            name,
        )

    def _check_formats_agree(self) -> None:
        if self.reasoning and (self.reasoning is HARMONY) != isinstance(self.call_format, Harmony):
            raise InvalidRequestError(
                "tool_call_parser 'openai' and reasoning_parser 'openai_gptoss' are one format, "
                "and neither works with another: name both, or neither",
                "tool_call_parser",
            )

    def _parser(
        self, syntax: CallSyntax | None, enforced: bool, prompt_token_ids: Sequence[int]
    ) -> ReplyParser:
        is_harmony = isinstance(syntax.format, Harmony) if syntax else self.reasoning is HARMONY
        if (layout := HARMONY if is_harmony else self.reasoning) is None:
            return ReplyParser(syntax)
        stage = layout.stage(prompt_token_ids, self._tokenizer, self._control_tokens)
        if is_harmony:
            return HarmonyParser(syntax, self.reasoning, stage, enforced=enforced)
        return ReplyParser(syntax, self.reasoning, stage)

    def _offered(self, tools: Mapping[str, Tool], choice: ToolChoice) -> Mapping[str, Tool]:
        """The tools that the reply may call."""
        if isinstance(choice, NamedTool):
            return _only(tools, frozenset([choice.name]))
        if choice == "required" and not tools:
            complaint = "'required' needs tools"
        elif choice == "auto" and tools and self.reads_tools and self._known_format is None:
            complaint = (
                "'auto' needs the model's tool call format, and that of its chat template is "
                "unknown: use 'required' or a named function, or set tool_call_parser "
                "(--tool-call-parser)"
            )
        else:
            return {} if choice == "none" else tools
        raise InvalidRequestError(f"tool_choice {complaint}", "tool_choice")

    def _enforce(
        self,
        offered: Mapping[str, Tool],
        choice: ToolChoice,
        parallel: bool,
        response_format: StructuredOutputsParams | None,
    ) -> tuple[StructuredOutputsParams, CallSyntax]:
        """A grammar, and a syntax that finds calls only where that grammar checks them."""
        named = isinstance(choice, NamedTool)
        offered = {  # Only strict tools promise that their schemas can be enforced.
            name: tool if tool.strict else tool.relaxed() if choice == "auto" else tool.loosened()
            for name, tool in offered.items()
        }
        tools = list(offered.values())
        lark = LarkWriter(self._control_tokens)
        try:
            rests = self.call_format.grammar(lark, tools, parallel and not named)
        except ConstraintError as error:
            raise InvalidRequestError(f"tools cannot be enforced: {error}", "tools") from error
        form = None
        if choice == "auto" and response_format is not None:
            form = lark.rule(_expression(response_format))
        bare = self.call_format.bare_prefixes(tools)
        if form and any("{" in prefix for prefix in bare):
            bare = ()  # Only an opener tells a call from a JSON answer.
        if isinstance(self.call_format, Harmony):
            answers = self.call_format.answers(lark, rests[""], form) if choice == "auto" else []
            starts = [rests[""], *answers]
        elif choice == "auto" and not form:
            starts = self._calls_after_text(lark, rests, bare)
        else:
            starts = [rests[""]] if bare else []
            starts += [f"{lark.marker(each)} {rests[each]}" for each in self.call_format.openers]
            starts += [form] if form else []
        syntax = CallSyntax(self.call_format, offered, bare, not form, True, named)
        return ToolGrammar(grammar=lark.grammar(one_of(starts))), syntax

    def _calls_after_text(
        self, lark: LarkWriter, rests: Mapping[str, str], bare: Sequence[str]
    ) -> list[str]:
        """The grammars of calls, of text, and of text and then calls."""
        openers = self.call_format.openers
        # The parser would look for a bare call after reasoning, and after its line breaks.
        thought = [self.reasoning.opener] if self.reasoning else []
        not_from = [*bare, *thought, "\n"] if bare else []
        starts = [rests[""]] if bare else []
        starts.append(lark.text_without(*openers, not_from=not_from))
        for opener in openers:
            others = [other for other in openers if other != opener]
            starts.append(
                f"{lark.text_through(opener, *others, not_from=not_from)} {rests[opener]}"
            )
        return starts

    def arranged(self, messages: Sequence[JsonObject]) -> Sequence[JsonObject]:
        """Messages from `template_messages`, with calls and results as the format has them."""
        if not any("tool_calls" in message for message in messages):
            return messages
        if not self.call_format.text_beside_calls:
            messages = history.with_calls_alone(messages)
        if self.call_format.result_follows_each_call:
            messages = history.with_result_after_each_call(messages)
        return messages

    def _messages(
        self, messages: Sequence[JsonObject], tools: Sequence[JsonObject] | None
    ) -> Sequence[JsonObject]:
        if not tools and not any(m.get("tool_calls") or m.get("role") == "tool" for m in messages):
            return messages
        if self.reads_tools and "tool_calls" in self._template:
            if self.call_format.one_call_per_turn:
                messages = history.with_calls_as_text(
                    messages, self.call_format, lambda _, n: n > 1
                )
            messages = history.with_readable_arguments(messages)
            return history.with_accepted_ids(messages, self.call_format)
        messages = history.with_calls_as_text(messages, self.call_format)
        if self.reads_tools:
            return messages
        # DeepSeek's templates list no tools, but show the results of calls in DeepSeek's form.
        if not (isinstance(self.call_format, DeepSeekV31) and "tool_calls" in self._template):
            messages = history.with_results_as_text(messages)
        return history.with_description(messages, tools, self.call_format) if tools else messages

    @property
    def reads_tools(self) -> bool:
        return reads_variable(self._template, "tools")

    @functools.cached_property
    def _control_tokens(self) -> Mapping[str, int]:
        return control_tokens(self._tokenizer)

    @functools.cached_property
    def _special_tokens(self) -> Mapping[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}


def _only(tools: Mapping[str, Tool], names: frozenset[str]) -> dict[str, Tool]:
    if unknown := names.difference(tools):
        message = f"tool_choice names {min(unknown)!r}, which is not among the tools"
        raise InvalidRequestError(message, "tool_choice")
    return {name: tool for name, tool in tools.items() if name in names}


def _expression(response_format: StructuredOutputsParams) -> str:
    try:
        return lark_expression(response_format)
    except ConstraintError as error:
        message = f"structured_outputs cannot be enforced: {error}"
        raise InvalidRequestError(message, "structured_outputs") from error
