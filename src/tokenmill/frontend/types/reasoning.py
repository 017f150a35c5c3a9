"""How models mark their reasoning, and where a prompt leaves it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from tokenmill.config.json import JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.grammar.lark import TAG, LarkWriter
from tokenmill.grammar.thinking import Stage as Stage


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str
    answer_tags: tuple[str, str] | None = None
    """What the model puts around the answer that follows its reasoning."""
    lead: str = ""
    """White space that the model writes before the opener."""
    gap: str = "\n"
    """What it writes between the closer and the answer."""
    short_openers: tuple[str, ...] = ()
    """Beginnings of the opener that suffice, the longest first."""
    after_closer: tuple[str, ...] = ()
    """If the model could go on to reason again: the ways in which anything else begins."""
    stays_in_content: bool = False
    """A reply's content keeps the reasoning, between its markers."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All that may be special tokens."""
        return (self.opener, self.closer, *TAG.findall(self.opener))

    def is_in(self, chat_template: str) -> bool:
        return any(text in chat_template for text in (self.opener, self.closer))

    def variables(self, given: JsonObject) -> JsonObject:
        """The chat template's variables, with values that the model was trained on."""
        return given

    def stage(
        self, prompt_token_ids: Sequence[int], tokenizer: Tokenizer, controls: Mapping[str, int]
    ) -> Stage:
        """Only the prompt's last turn counts: markers in earlier ones are somebody's text."""
        own = self.markers
        boundaries = {token_id for text, token_id in controls.items() if text not in own}
        turn = _text_after(boundaries, prompt_token_ids, tokenizer)
        opened, closed = turn.rfind(self.opener), turn.rfind(self.closer)
        return "before" if opened == closed else "inside" if opened > closed else "after"

    def grammar(self, lark: LarkWriter, stage: Stage, answer: str, *, has_header: bool) -> str:
        """The rest of the reasoning, and `answer`. The parser drops the line breaks between them.

        `has_header` tells whether `answer` includes the header that a format may put before it.
        """
        if stage == "after":
            return answer
        rest = f"{lark.text_through(self.closer)} /\\n{{1,2}}/?"
        if stage == "inside":
            return f"{rest} {answer}"
        openers = map(lark.eager_marker, dict.fromkeys([self.opener, self.lead + self.opener]))
        return f"(({' | '.join(openers)}) {rest})? {answer}"


_EFFORTS = {"low": "low", "medium": "medium", "high": "high"}
_EFFORTS |= {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class HarmonyReasoning(ReasoningFormat):
    """gpt-oss reasons in a message on its analysis channel, and answers in another message.

    The stage `after` lies within the body of an answer, or in a prompt that is no chat.
    """

    @property
    def markers(self) -> tuple[str, ...]:
        return ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

    def is_in(self, chat_template: str) -> bool:
        return all(text in chat_template for text in ("<|start|>", "<|channel|>", "<|message|>"))

    def variables(self, given: JsonObject) -> JsonObject:
        """The model knows three efforts, and always reasons."""
        effort = given.get("reasoning_effort")
        if effort is None:
            effort = "none" if given.get("enable_thinking") is False else None
        if effort is None:
            return {name: value for name, value in given.items() if name != "reasoning_effort"}
        if not isinstance(effort, str) or effort not in _EFFORTS:
            message = f"reasoning_effort must be one of {', '.join(_EFFORTS)}, got {effort!r:.80}"
            raise InvalidRequestError(message, "reasoning_effort")
        return {**given, "reasoning_effort": _EFFORTS[effort]}

    def stage(
        self, prompt_token_ids: Sequence[int], tokenizer: Tokenizer, controls: Mapping[str, int]
    ) -> Stage:
        start = [controls["<|start|>"]] if "<|start|>" in controls else []
        message = _text_after(start, prompt_token_ids, tokenizer)
        if not start:
            message = message.rpartition("<|start|>")[2]
        if message == "assistant":
            return "before"
        is_open = message.startswith(f"assistant{self.opener}") and self.closer not in message
        return "inside" if is_open else "after"

    def grammar(self, lark: LarkWriter, stage: Stage, answer: str, *, has_header: bool) -> str:
        if stage == "after" and not has_header:
            return answer
        rest, messages = (
            self.rest_of_message(lark),
            answer if has_header else self.final(lark, answer),
        )
        if stage != "before":
            return f"{rest} {messages}"
        header = f'{lark.marker("<|channel|>")} "analysis" {lark.marker("<|message|>")}'
        return f"({header} {rest})? {messages}"

    def rest_of_message(self, lark: LarkWriter) -> str:
        """A body, and the start of the next message."""
        return f'{lark.text_through(self.closer)} {lark.marker("<|start|>")} "assistant"'

    def header_end(self, lark: LarkWriter) -> str:
        """What follows a channel or a recipient: perhaps the body's type, and the body's marker."""
        return f'(" " {lark.marker("<|constrain|>")}? "json")? {lark.marker("<|message|>")}'

    def final(self, lark: LarkWriter, body: str) -> str:
        return f'{lark.marker("<|channel|>")} "final" {self.header_end(lark)} {body}'


def _text_after(boundaries: Container[int], token_ids: Sequence[int], tokenizer: Tokenizer) -> str:
    start = len(token_ids)
    while start and token_ids[start - 1] not in boundaries:
        start -= 1
    return tokenizer.decode(list(token_ids[start:]), skip_special_tokens=False)


_THINK = ReasoningFormat("deepseek_r1", "<think>", "</think>")
_GLM = replace(_THINK, name="glm45", lead="\n")
_GRANITE_33 = ReasoningFormat("granite33", "<think>", "</think>", ("<response>", "</response>"))
_GEMMA_4 = ReasoningFormat(
    "gemma4",
    "<|channel>thought\n",
    "<channel|>",
    gap="",
    short_openers=("<|channel>thought", "<|channel>"),
)
HARMONY = HarmonyReasoning(
    "openai_gptoss",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after_closer=tuple(
        f"<|start|>assistant{header}"
        for header in ("<|channel|>final", "<|channel|>commentary", " to")
    ),
)

REASONING_FORMATS: Mapping[str, ReasoningFormat | None] = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "kimi_k2", "minimax_m2"), _THINK),
    **dict.fromkeys(("nemotron_v3", "olmo3"), _THINK),
    **dict.fromkeys(("glm45", "glm47"), _GLM),
    "minimax_m2_append_think": replace(
        _THINK, name="minimax_m2_append_think", stays_in_content=True
    ),
    "gemma4": _GEMMA_4,
    "openai_gptoss": HARMONY,
    "mistral": ReasoningFormat("mistral", "[THINK]", "[/THINK]", gap=""),
    "seed_oss": ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>"),
    "granite": ReasoningFormat("granite", "Here is my thought process:", "Here is my response:"),
    "granite33": _GRANITE_33,
    "none": None,
}
"""By the names of `--reasoning-parser`."""


def detect_reasoning(chat_template: str) -> ReasoningFormat | None:
    if "<response></response>" in chat_template and _GRANITE_33.opener in chat_template:
        return _GRANITE_33
    if "[gMASK]" in chat_template and r"\n<think>" in chat_template:
        return _GLM
    return next((f for f in REASONING_FORMATS.values() if f and f.is_in(chat_template)), None)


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
