"""Renders a conversation as Transformers does. Templates come with models, hence the sandbox."""

import functools
import json
import reprlib
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.config.json import Json
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.conversation import Record, records, template_kwargs, template_messages
from tokenmill.frontend.chat.escapes import PART_BREAK
from tokenmill.frontend.chat.image_marks import MARK, ImageTokens, as_parts
from tokenmill.frontend.types.prompts import ChatPrompt, check_unicode

# Appended to a message that is to be continued, to find its end in the rendered text. The space
# shows whether the template trims content.
_END_MARK = "TOKENMILL_END_OF_FINAL_MESSAGE "

_PROBE = "TEXTMARK"
_USER: Record = {"role": "user", "content": "a"}
_CALL: Record = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
_AROUND: Mapping[str, tuple[list[Record], list[Record]]] = {
    "system": ([], [_USER]),
    "user": ([], []),
    "assistant": ([_USER], []),
    "tool": ([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], []),
}
"""What comes before and after a message of each role, in the smallest conversation with one."""
_TOOL: Record = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "a",
        "parameters": {"type": "object", "properties": {}},
    },
}


class _Place(NamedTuple):
    """What decides which branch of a template shows a message."""

    role: str
    has_calls: bool = False
    has_tools: bool = False


def render_chat(
    source: str,
    chat: ChatPrompt,
    special_tokens: Mapping[str, str],
    images: ImageTokens | None = None,
) -> str:
    """The prompt text for `chat`, with every special token that the model expects, BOS included.

    With `images`, it has the marks of the chat's images, and nothing else that spells one.
    """
    for name in chat.reply_options():
        raise InvalidRequestError(f"{name} applies only to generating a reply", name)
    try:
        messages = template_messages(chat.messages, source)
        variables = _variables(messages, chat)
        if images:
            images.escape_within(variables)
    except RecursionError:
        raise InvalidRequestError("the conversation is nested too deeply", "messages") from None
    numbers = _shape_content(messages, source, images, bool(variables["tools"]))
    text = render(source, {**special_tokens, **variables})
    if images and numbers:
        text = images.with_marks(text, numbers)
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
        template = environment.from_string(source, globals=functions)
    except jinja2.TemplateSyntaxError as error:
        raise InvalidRequestError(
            f"the chat template is not valid Jinja: line {error.lineno}: {error.message}",
            "chat_template",
        ) from None
    template.globals = dict(template.globals)  # Each rendering copies them, and a ChainMap slowly.
    return template


def _shape_content(
    messages: list[Record], source: str, images: ImageTokens | None, has_tools: bool
) -> list[str]:
    """Make lists of the contents that need to be; return the numbers of the image parts in them.

    Where the template would not show an image part, as many do not in a tool's result, the image's
    mark stays in the text. So it does beside calls, where Gemma 4's shows it after their results.
    Where it would not show several text parts, a line break joins them.
    """
    numbers: list[str] = []
    needs_lists = _needs_lists(source)
    for message in messages if images or needs_lists else ():
        text, role = str(message["content"]), str(message["role"])
        place = _Place(role, "tool_calls" in message, has_tools)
        found = [] if place.has_calls else MARK.findall(text)
        has_parts = bool(images and found and _shows_images(source, place, images.marker))
        has_breaks = PART_BREAK in text and _shows_texts(source, place)
        if not has_breaks:
            message["content"] = text = text.replace(PART_BREAK, "\n")
        if has_parts or has_breaks or needs_lists:
            message["content"] = as_parts(text, images=has_parts)
        numbers += found if has_parts else []
    return numbers


@functools.lru_cache(maxsize=16)
def _needs_lists(source: str) -> bool:
    """Whether it loses a string, as the templates of some models for images do."""
    if _PROBE in _probe(source, _Place("user"), _PROBE).upper():
        return False
    shown = _probe(source, _Place("user"), as_parts(_PROBE, images=False))
    return _PROBE in shown and "'type'" not in shown


@functools.lru_cache(maxsize=64)
def _shows_images(source: str, place: _Place, marker: str) -> bool:
    text: Record = {"type": "text", "text": _PROBE}
    shown = _probe(source, place, [text, {"type": "image"}, text])
    return shown.count(marker) == 1 and shown.count(_PROBE) == 2


@functools.lru_cache(maxsize=64)
def _shows_texts(source: str, place: _Place) -> bool:
    """Not if it prints the list itself, or only the first part, as Gemma 3's does for a system."""
    shown = _probe(source, place, as_parts(_PROBE + PART_BREAK + _PROBE, images=False))
    around = shown.split(_PROBE)
    return len(around) == 3 and "text" not in around[1]


def _probe(source: str, place: _Place, content: Json) -> str:
    if (role := place.role) not in _AROUND:
        return ""
    before, after = _AROUND[role]
    if role != "user" and _needs_lists(source):
        before, after = (
            [{**each, "content": as_parts("a", images=False)} for each in side]
            for side in (before, after)
        )
    message: Record = {"role": role, "content": content, "tool_call_id": _CALL["id"]}
    if place.has_calls:
        message["tool_calls"] = [_CALL]
    variables = {"tools": [_TOOL] if place.has_tools else None, "bos_token": "", "eos_token": ""}
    try:
        return render(source, {"messages": [*before, message, *after], **variables})
    except InvalidRequestError:
        return ""


def _variables(messages: list[Record], chat: ChatPrompt) -> Record:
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
