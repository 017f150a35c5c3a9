"""Renders a conversation as Transformers does. Templates come with models, hence the sandbox."""

import functools
import json
import reprlib
from collections.abc import Mapping
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.conversation import Record, records, template_kwargs, template_messages
from tokenmill.frontend.types.prompts import ChatPrompt, check_unicode

# Appended to a message that is to be continued, to find its end in the rendered text. The space
# shows whether the template trims content.
_END_MARK = "TOKENMILL_END_OF_FINAL_MESSAGE "


def render_chat(source: str, chat: ChatPrompt, special_tokens: Mapping[str, str]) -> str:
    """The prompt text for `chat`, with every special token that the model expects, BOS included."""
    for name in chat.reply_options():
        raise InvalidRequestError(f"{name} applies only to generating a reply", name)
    try:
        variables = _variables(source, chat)
    except RecursionError:
        raise InvalidRequestError("the conversation is nested too deeply", "messages") from None
    text = render(source, {**special_tokens, **variables})
    return _cut_at_end_mark(text) if chat.continue_final_message else text


def render(source: str, variables: Mapping[str, object]) -> str:
    """The variables, `messages` among them, reach the template as they are."""
    template = compile_template(source)
    try:
        text = template.render(variables)
    except Exception as error:  # A template is a program: on odd input it can fail in any way.
        raise InvalidRequestError(
            f"the chat template refused this conversation: {error}", "messages"
        ) from error
    check_unicode(text, "messages")
    return text


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    if "{{" not in source and "{%" not in source:  # Most likely a path or a misspelt name.
        raise InvalidRequestError(
            f"the chat template {reprlib.repr(source)} is neither Jinja source nor the name of "
            "one of the model's templates",
            "chat_template",
        )
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    try:
        return environment.from_string(source, globals=functions)
    except jinja2.TemplateSyntaxError as error:
        raise InvalidRequestError(
            f"the chat template is not valid Jinja: line {error.lineno}: {error.message}",
            "chat_template",
        ) from None


def _variables(source: str, chat: ChatPrompt) -> Record:
    messages = template_messages(chat.messages, source)
    if chat.continue_final_message:
        if chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        messages[-1]["content"] = f"{messages[-1]['content']}{_END_MARK}"
    return {
        "messages": messages,
        "tools": records(chat.tools, "tools") if chat.tools else None,
        "documents": records(chat.documents, "documents") if chat.documents else None,
        "add_generation_prompt": chat.add_generation_prompt,
        **template_kwargs(chat.chat_template_kwargs),
    }


def _cut_at_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    if not mark:
        raise InvalidRequestError(
            "the chat template leaves out the final message, so it cannot be continued",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    def __init__(self, environment: jinja2.Environment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
