"""What a chat template does, found by reading its source and by rendering small conversations."""

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.conversation import SYSTEM_ROLES
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.reasoning import (
    HARMONY,
    REASONING_FORMATS,
    ReasoningFormat,
    control_tokens,
)

_SYSTEM, _USER, _ASSISTANT = (
    {"role": role, "content": "a"} for role in ("system", "user", "assistant")
)
_RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "a"}
_CALL: JsonObject = {"id": "abcdefghi", "type": "function", "function": {"name": "f"}}
_QUESTION, _THOUGHT = "QUESTIONMARK", "THOUGHTMARK"
_NO_OPTIONS = ChatPrompt(())


def find_template(templates: Mapping[str, str], choice: str | None, *, tools: bool) -> str | None:
    """The source to render with. `choice` is Jinja source, or the name of a template."""
    if choice:
        return templates.get(choice, choice)
    default = templates.get("default")
    return templates.get("tool_use", default) if tools else default


@functools.lru_cache(64)
def reads_variable(chat_template: str, name: str) -> bool:
    import jinja2  # It is slow to import.

    previous = ""
    with contextlib.suppress(jinja2.TemplateSyntaxError):  # Rendering reports it.
        for _, kind, text in jinja2.Environment().lex(chat_template):
            if kind == "name" and text == name and previous != ".":
                return True
            previous = text
    return False


class TemplateTraits:
    """Of one template with one model's tokenizer."""

    def __init__(self, text: TextAssets, source: str, eos_token_ids: Collection[int] = ()) -> None:
        self.source = source
        self._text = text
        self._eos_token_ids = eos_token_ids

    def render(self, messages: Sequence[JsonObject], chat: ChatPrompt = _NO_OPTIONS) -> str:
        """The prompt for `chat` with these messages, or "" if the template refuses them."""
        from tokenmill.frontend.chat.template import render_chat  # Jinja is slow to import.

        try:
            chat = replace(chat, messages=messages)
            return render_chat(self.source, chat, self._text.special_tokens)
        except InvalidRequestError:
            return ""

    def takes_tools(self, chat: ChatPrompt) -> bool:
        return bool(self.render([_USER], chat))

    def with_own_switch(self, variables: JsonObject) -> dict[str, Json]:
        """`enable_thinking` also sets `thinking`, where the template knows it only by that name."""
        if (
            "enable_thinking" in variables
            and reads_variable(self.source, "thinking")
            and not reads_variable(self.source, "enable_thinking")
        ):
            return {"thinking": variables["enable_thinking"], **variables}
        return dict(variables)

    @functools.cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The tokens with which the template opens and closes turns."""
        tokenizer, named = self._text.tokenizer, self._text.special_tokens
        added = tokenizer.get_added_tokens_decoder()
        special = {token.content for token in added.values() if token.special}
        turns = [_USER, _ASSISTANT, _USER]
        if prompt := self.render([_SYSTEM, *turns]) or self.render(turns):
            # BOS opens a turn only if it comes again, as in Llama 2.
            prompt = prompt.lstrip().removeprefix(named.get("bos_token", ""))
            found = {token for token in control_tokens(tokenizer) if token in prompt}
        else:  # The template needs more, such as tools.
            found = {t for t in special if t in self.source or t == named.get("eos_token")}
        # Only special tokens count here. Qwen's `<tool_response>` lies within a turn, and its
        # template expects to find it in users' messages too.
        with_result = self.render([_USER, _RESULT, _ASSISTANT])
        without = self.render([_USER, _ASSISTANT])
        found.update(token for token in special if with_result.count(token) > without.count(token))
        # Some tokens close only certain turns, as Llama 3's `<|eom_id|>` does after a call.
        endings = (added[id_].content for id_ in self._eos_token_ids if id_ in added)
        found.update(token for token in endings if token in self.source)
        for reasoning in filter(None, REASONING_FORMATS.values()):
            if reasoning is not HARMONY:  # Its closer ends every message.
                found -= {reasoning.opener, reasoning.closer}
        return frozenset(token for token in found if len(token.strip()) > 1)

    def reasoning_padding(self, reasoning: ReasoningFormat) -> tuple[str, str]:
        """The white space that the template puts between the markers and earlier reasoning."""
        opener, closer = map(re.escape, (reasoning.opener, reasoning.closer))
        found = re.search(rf"{opener}(\s*){_THOUGHT}(\s*){closer}", self._with_reasoning)
        return (found[1], found[2]) if found else ("", "")

    @functools.cached_property
    def _with_reasoning(self) -> str:
        """Prompts in which an answer and a call have `reasoning_content`."""
        apart = {**_ASSISTANT, "reasoning_content": _THOUGHT}
        calling: JsonObject = {**apart, "content": "", "tool_calls": [_CALL]}
        return self.render([_USER, apart]) + self.render([_USER, calling, _RESULT])

    def keeps_reasoning_in_content(
        self, reasoning: ReasoningFormat, first: JsonObject, chat: ChatPrompt
    ) -> bool:
        """Whether earlier reasoning reaches the prompt within `content`, and in no other way.

        Not if the template writes an empty one there itself, as SmolLM3's does once `chat`'s
        variables or its `first` message turn thinking off.
        """
        if _THOUGHT in self._with_reasoning:
            return False
        within = {**_ASSISTANT, "content": f"{reasoning.opener}{_THOUGHT}{reasoning.closer}a"}
        system = [first] if first["role"] in SYSTEM_ROLES else []
        messages = [*system, {**_USER, "content": _QUESTION}, within, _USER]
        prompt = self.render(messages, replace(chat, continue_final_message=False))
        lead, thought, _ = prompt.partition(_QUESTION)[2].partition(_THOUGHT)
        return bool(thought) and reasoning.closer not in lead
