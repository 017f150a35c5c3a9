"""Whisper's procedure for a recording: detect the language, then decode one window after another.

It is a generator of engine sequences, which is sent the reply to each. The sequences of one window
begin with the same audio, so all but the first find its keys and values in the prefix cache.
"""

import itertools
import math
import zlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

from tokenmill.config.sections import SpeechConfig
from tokenmill.frontend.audio.spectrogram import FRAMES_PER_SECOND, Spectrogram
from tokenmill.frontend.speech.vocabulary import SpeechVocabulary, TranscriptRules
from tokenmill.frontend.types.transcription import Segment, TranscriptionParams
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.grammar.words import AllowedTokens
from tokenmill.messages.media import Media
from tokenmill.messages.request import Sampling
from tokenmill.messages.scores import TokenScore

_FRAMES_PER_TIMESTAMP = 2
_HOTTEST_CONTEXT = 0.5
"""Text that was sampled at this temperature or more would mislead the next window."""
_SEEDS = 2**64


class Round(NamedTuple):
    """One sequence, without the positions of its audio."""

    window: Media
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    constraint: TokenConstraint
    is_final: bool = False
    """Whether its text is sure to be kept, and so may be shown while it grows."""


_Result = TypeVar("_Result")
Rounds: TypeAlias = Generator[Round, Sequence[TokenScore], _Result]


class _Piece(NamedTuple):
    """A segment's tokens, and its frames from the start of its window."""

    start: int
    end: int
    token_ids: list[int]


class _Reply(NamedTuple):
    token_ids: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None


@dataclass(frozen=True)
class SpeechModel:
    name: str
    config: SpeechConfig
    vocabulary: SpeechVocabulary
    context_length: int
    """The most text tokens in a sequence."""

    @property
    def max_previous(self) -> int:
        """How many tokens of earlier text a window sees."""
        return self.context_length // 2 - 1


class WindowDecoder:
    def __init__(
        self,
        model: SpeechModel,
        recording: Spectrogram,
        params: TranscriptionParams,
        language: str | None,
        attempts: Sequence[Sampling],
    ) -> None:
        """`attempts` has the settings for each temperature."""
        self.language = language
        self.segments: list[Segment] = []
        self._model, self._words = model, model.vocabulary
        self._recording, self._params, self._attempts = recording, params, attempts
        self._timestamps = params.timestamps or recording.num_frames > model.config.num_frames

    def rounds(self) -> Rounds[None]:
        words, params, recording = self._words, self._params, self._recording
        start = [words.start]
        if self.language is None:
            codes = {token_id: code for code, token_id in words.languages.items()}
            likeliest = yield from self._ask(0, start, list(codes))
            self.language = codes[likeliest.token_id]
        if words.languages:
            start += words.languages[self.language], words.tasks[params.task]
        if not self._timestamps:
            start.append(words.no_timestamps)

        seek, previous = 0, words.encode_last(params.prompt, self._model.max_previous)
        while seek < recording.num_frames:
            reply = yield from self._decode(seek, previous, start)
            length = min(self._model.config.num_frames, recording.num_frames - seek)
            pieces, used = ([], length) if reply is None else self._cut(reply.token_ids, length)
            if reply is not None:
                self.segments += (self._segment(seek, piece, reply) for piece in pieces)
            if reply is not None and params.condition_on_prev_tokens:
                previous += (token_id for piece in pieces for token_id in piece.token_ids)
                is_reliable = reply.temperature < _HOTTEST_CONTEXT
                previous = previous[-self._model.max_previous :] if is_reliable else []
            seek += used

    def settled_text(self, token_ids: Sequence[int]) -> str:
        """What is sure to be kept of a final round that has come this far."""
        if self._timestamps:
            token_ids = token_ids[: max(self._boundaries(token_ids), default=0)]
        pieces, _ = self._cut(list(token_ids), 0)
        return "".join(self._words.decode(piece.token_ids) for piece in pieces)

    def _ask(self, seek: int, prompt: Sequence[int], choices: Sequence[int]) -> Rounds[TokenScore]:
        """The likeliest of some tokens."""
        constraint = AllowedTokens(choices, self._words.size)
        window = self._recording.window(seek)
        scores = yield Round(window, prompt, 1, Sampling(temperature=0.0), constraint)
        return scores[0]

    def _decode(
        self, seek: int, previous: Sequence[int], start: Sequence[int]
    ) -> Rounds[_Reply | None]:
        """None for a window that is silent."""
        words, params = self._words, self._params
        context = [words.previous, *previous] if previous else []
        no_speech_prob = None
        if params.timestamps or params.no_speech_threshold is not None:
            silence = yield from self._ask(seek, [*context, words.start], [words.no_speech])
            no_speech_prob = math.exp(silence.logprob)
        seems_silent = _exceeds(no_speech_prob, params.no_speech_threshold)
        if seems_silent and params.logprob_threshold is None:
            return None

        window, prompt = self._recording.window(seek), [*context, *start]
        room = self._model.context_length - len(prompt)
        thresholds = params.logprob_threshold, params.compression_ratio_threshold
        for count, sampling in enumerate(self._attempts, 1):
            is_last = count == len(self._attempts) or thresholds == (None, None)
            scores = yield Round(
                window,
                prompt,
                min(room, params.max_tokens or room),
                replace(
                    sampling,
                    seed=(sampling.seed + (seek << 32) + count) % _SEEDS,
                    first_timestamp=words.first_timestamp if self._timestamps else 0,
                ),
                TranscriptRules(words, self._timestamps),
                is_final=is_last and not seems_silent,
            )
            token_ids = [score.token_id for score in scores if score.token_id != words.end]
            text = words.decode(token_ids).strip().encode()
            logprob = sum(score.logprob for score in scores) / len(scores)
            ratio = len(text) / len(zlib.compress(text))
            is_unsure = _exceeds(params.logprob_threshold, logprob)
            if seems_silent and is_unsure:
                return None
            if is_last or not (is_unsure or _exceeds(ratio, params.compression_ratio_threshold)):
                break
        return _Reply(token_ids, sampling.temperature, logprob, ratio, no_speech_prob)

    def _cut(self, token_ids: list[int], length: int) -> tuple[list[_Piece], int]:
        """The segments in a window of `length` frames, and how many frames they account for.

        Speech that the window's end cuts off is left to the next window.
        """
        first = self._words.first_timestamp
        if not self._timestamps:
            return [_Piece(0, length, token_ids)], length

        def frame(token_id: int) -> int:
            return (token_id - first) * _FRAMES_PER_TIMESTAMP

        ends = list(self._boundaries(token_ids))
        if not ends:
            last = max(token_ids, default=first)
            return [_Piece(0, frame(last) if last > first else length, token_ids)], length
        is_complete = token_ids[-2] < first <= token_ids[-1]  # Nothing is said after that.
        bounds = itertools.pairwise([0, *ends, len(token_ids)] if is_complete else [0, *ends])
        runs = [token_ids[start:stop] for start, stop in bounds]
        pieces = [_Piece(frame(run[0]), frame(run[-1]), run) for run in runs]
        return pieces, length if is_complete else pieces[-1].end

    def _boundaries(self, token_ids: Sequence[int]) -> Iterator[int]:
        """The index of each timestamp that follows another, and so starts a segment."""
        for index, pair in enumerate(itertools.pairwise(token_ids), 1):
            if min(pair) >= self._words.first_timestamp:
                yield index

    def _segment(self, seek: int, piece: _Piece, reply: _Reply) -> Segment:
        start, end = (
            min((seek + frame) / FRAMES_PER_SECOND, self._recording.duration)
            for frame in (piece.start, piece.end)
        )
        text = self._words.decode(piece.token_ids)
        return Segment(start, end, text, piece.token_ids, seek, *reply[1:])


def _exceeds(value: float | None, bound: float | None) -> bool:
    return value is not None and bound is not None and value > bound
