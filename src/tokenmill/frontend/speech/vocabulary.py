"""Whisper's special tokens, and the rules for what it may write next."""

import copy
from collections.abc import Iterable

import numpy as np

from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.settings import Settings
from tokenmill.frontend.speech.languages import LANGUAGE_NAMES
from tokenmill.frontend.text.detokenizer import Detokenizer
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.grammar.constraint import mask_of
from tokenmill.messages.step import TokenMask

_MULTILINGUAL_SIZE = 51_865
_MOST_CHARS_PER_TOKEN = 64


class SpeechVocabulary:
    """Ids run through text, the end of text, the other special tokens, and then timestamps."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, size: int) -> None:
        # Older checkpoints keep the generation settings in config.json.
        config = Settings(checkpoint.name, {**checkpoint.config, **checkpoint.generation_config})

        def find(name: str) -> int:
            token_id = tokenizer.convert_tokens_to_ids(f"<|{name}|>")
            if token_id is None or token_id >= size:
                raise config.error(f"a Whisper model needs the token <|{name}|> in its tokenizer")
            return token_id

        def suppressed(key: str) -> TokenMask:
            return mask_of([id_ for id_ in config.items(key, int) if 0 <= id_ < size], size)

        self._tokenizer, self.size = tokenizer, size
        self.end, self.start = find("endoftext"), find("startoftranscript")
        self.previous, self.no_timestamps = find("startofprev"), find("notimestamps")
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        self.tasks: dict[str, int] = {}
        self.languages: dict[str, int] = {}
        """Both are empty if the model knows only English."""
        if config.flag("is_multilingual", size >= _MULTILINGUAL_SIZE):
            self.tasks = {task: find(task) for task in ("transcribe", "translate")}
            ids = {code: tokenizer.convert_tokens_to_ids(f"<|{code}|>") for code in LANGUAGE_NAMES}
            self.languages = {code: id_ for code, id_ in ids.items() if id_ is not None}
        self.default_language = config.optional("language", str)
        """A fine-tuned model may name one."""
        self.latest_start = config.count("max_initial_timestamp_index", size, least=0)
        self.allowed = self.mask(range(size)) & ~suppressed("suppress_tokens")
        self.allowed_first = self.allowed & ~suppressed("begin_suppress_tokens")
        self.below_timestamps = self.allowed & self.mask(range(self.no_timestamps))

    def __getstate__(self) -> dict[str, object]:
        """`TranscriptRules` take it to the engine's process, where they need no text."""
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    def mask(self, ids: range) -> TokenMask:
        bits = np.zeros(self.size + -self.size % 32, np.bool_)
        bits[: self.size][ids.start : ids.stop] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def encode_last(self, text: str, count: int) -> list[int]:
        """At most so many tokens from the end. What looks like a special token stays text."""
        backend, text = self._tokenizer.backend_tokenizer, text.strip()
        if not text:
            return []
        words = backend.pre_tokenizer.pre_tokenize_str(" " + text[-_MOST_CHARS_PER_TOKEN * count :])
        return [token.id for word, _ in words for token in backend.model.tokenize(word)][-count:]

    def decode(self, token_ids: Iterable[int]) -> str:
        """Only text. Further tokens extend the result, and never change it."""
        detokenizer = Detokenizer(self._tokenizer.bytes_by_id, frozenset(), None)
        return "".join(detokenizer.push(id_) for id_ in token_ids if id_ < self.end)


class TranscriptRules:
    """The `TokenConstraint` of one window. It leaves out the tokens that the model suppresses.

    With timestamps, a segment is a timestamp, text and a later timestamp, and time never runs
    backwards. The sampler has the one rule that depends on logits: see `Sampling.first_timestamp`.
    """

    def __init__(self, vocabulary: SpeechVocabulary, timestamps: bool) -> None:
        self._vocabulary, self._timestamps = vocabulary, timestamps
        self._mask = vocabulary.allowed_first
        self._in_text = False
        self._latest = vocabulary.first_timestamp
        if timestamps:
            starts = range(self._latest, self._latest + vocabulary.latest_start + 1)
            self._mask = self._mask & vocabulary.mask(starts)

    def mask(self) -> TokenMask:
        return self._mask

    def advance(self, token_id: int) -> None:
        words = self._vocabulary
        if not self._timestamps:
            self._mask = words.allowed
        elif token_id < words.first_timestamp:
            if not self._in_text:
                self._mask = words.below_timestamps | self._timestamps_from(self._latest + 1)
            self._in_text = True
        else:
            self._mask = words.below_timestamps
            if self._in_text:  # The segment has ended, so the next starts or the reply ends.
                special = self._mask & ~words.mask(range(words.end))
                self._mask = special | self._timestamps_from(token_id)
            self._in_text, self._latest = False, token_id

    def fork(self) -> "TranscriptRules":
        return copy.copy(self)

    def _timestamps_from(self, token_id: int) -> TokenMask:
        words = self._vocabulary
        return words.allowed & words.mask(range(token_id, words.size))
