"""How models mark their reasoning, and where a prompt leaves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from tokenmill.grammar.lark import LarkWriter
from tokenmill.grammar.thinking import Stage as Stage


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str
    answer_tags: tuple[str, str] | None = None
    """What the model puts around the answer that follows its reasoning."""

    def stage(
        self, prompt_token_ids: Sequence[int], tokenizer: Tokenizer, controls: Mapping[str, int]
    ) -> Stage:
        """Only the prompt's last turn counts: markers in earlier ones are somebody's text."""
        boundaries = {i for text, i in controls.items() if text not in (self.opener, self.closer)}
        start = len(prompt_token_ids)
        while start and prompt_token_ids[start - 1] not in boundaries:
            start -= 1
        turn = tokenizer.decode(list(prompt_token_ids[start:]), skip_special_tokens=False)
        opened, closed = turn.rfind(self.opener), turn.rfind(self.closer)
        return "before" if opened == closed else "inside" if opened > closed else "after"

    def grammar(self, lark: LarkWriter, stage: Stage) -> str:
        """What may come before the answer. The parser drops the line breaks at its end."""
        if stage == "after":
            return ""
        rest = f"{lark.text_through(self.closer)} /\\n{{1,2}}/?"
        return rest if stage == "inside" else f"({lark.eager_marker(self.opener)} {rest})?"


_THINK = ReasoningFormat("deepseek_r1", "<think>", "</think>")
_GRANITE_33 = ReasoningFormat("granite33", "<think>", "</think>", ("<response>", "</response>"))

REASONING_FORMATS: Mapping[str, ReasoningFormat | None] = {
    "deepseek_r1": _THINK,
    "qwen3": _THINK,
    "glm45": _THINK,
    "mistral": ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    "seed_oss": ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"),
    "granite": ReasoningFormat("granite", "Here is my thought process:", "Here is my response:"),
    "granite33": _GRANITE_33,
    "none": None,
}
"""By the names of `--reasoning-parser`."""


def detect_reasoning(chat_template: str) -> ReasoningFormat | None:
    if "<response></response>" in chat_template and _GRANITE_33.opener in chat_template:
        return _GRANITE_33
    for found in REASONING_FORMATS.values():
        if found and (found.opener in chat_template or found.closer in chat_template):
            return found
    return None


def reasoning_format(name: str | None, chat_template: str) -> ReasoningFormat | None:
    """The format of that name, or without a name the template's."""
    detected = detect_reasoning(chat_template)
    if not name or (name == "granite" and detected is _GRANITE_33):  # vLLM has only that name.
        return detected
    return REASONING_FORMATS[name]


def control_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """The added tokens that a grammar must name by id: special ones, and any in angle brackets."""
    return {
        token.content: token_id
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }
