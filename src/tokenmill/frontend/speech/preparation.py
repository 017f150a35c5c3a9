"""Checks a request for a transcript, and makes its job."""

import functools
import reprlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.checkpoints import Checkpoint
from tokenmill.config.sections import EngineConfig
from tokenmill.errors import ConfigError, InvalidRequestError, OverloadedError
from tokenmill.frontend.audio.decoding import DurationLimit, read_audio
from tokenmill.frontend.audio.prompts import after_window
from tokenmill.frontend.audio.spectrogram import Spectrogram
from tokenmill.frontend.generate.preparation import RequestPreparer
from tokenmill.frontend.speech.job import Transcription
from tokenmill.frontend.speech.languages import language_code
from tokenmill.frontend.speech.vocabulary import SpeechVocabulary
from tokenmill.frontend.speech.windows import Round, SpeechModel, WindowDecoder
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.frontend.types.transcription import Transcript, TranscriptionParams
from tokenmill.messages.request import EngineRequest

_LEAST_CONTEXT = 16
_LONGEST_RECORDINGS_HELD = 8
"""A small file can hold hours of silence, so the bytes of requests do not bound their memory."""


def speech_model(config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> SpeechModel:
    """For a model that takes speech. Raises `ConfigError` and `CheckpointError`."""
    model = config.model
    assert model.speech is not None
    room = config.scheduler.max_request_len - model.speech.text_start
    if (context := min(model.max_model_len, room)) < _LEAST_CONTEXT:
        raise ConfigError(
            f"{model.name} needs room for a window of sound and {_LEAST_CONTEXT} tokens; raise "
            + ("kv_cache_memory_bytes" if room < _LEAST_CONTEXT else "max_model_len")
        )
    words = SpeechVocabulary(checkpoint, tokenizer, model.vocab_size)
    return SpeechModel(model.name, model.speech, words, context)


class Transcriber:
    """Safe to use from several threads."""

    def __init__(self, model: SpeechModel, preparer: RequestPreparer, max_seconds: float) -> None:
        self._model, self._preparer, self._max_seconds = model, preparer, max_seconds
        self._held_seconds, self._lock = 0.0, threading.RLock()

    def check(self, params: object) -> TranscriptionParams:
        """A checked copy, in which any language is a code."""
        if not isinstance(params, TranscriptionParams | None):
            raise InvalidRequestError(
                f"params must be a TranscriptionParams, got {reprlib.repr(params)}", "params"
            )
        params = params.clone() if params else TranscriptionParams()
        name, words = self._model.name, self._model.vocabulary
        if params.task == "translate" and not words.tasks:
            raise InvalidRequestError(f"{name} knows only English, and cannot translate", "task")
        known = words.languages or ["en"]
        if language := params.language or (words.default_language if words.languages else "en"):
            params.language = language_code(language)
            if params.language not in known:
                raise InvalidRequestError(
                    f"language is {language[:40]!r}, but {name} knows only {', '.join(known)}",
                    "language",
                )
        return params

    def seed_for(self, params: TranscriptionParams) -> int:
        """As `RequestPreparer.seed_for`."""
        return self._preparer.seed_for(SamplingParams(seed=params.seed))

    def prepare(
        self,
        audio: object,
        params: TranscriptionParams,
        seed: int,
        name: str | None = None,
        priority: int = 0,
    ) -> Transcription:
        """`params` comes from `check`. Raises `InvalidRequestError`, and queues nothing."""
        preparer = self._preparer
        sequence_for = functools.partial(self._sequence, preparer.priority(priority))
        recording = Spectrogram(
            read_audio(audio, DurationLimit(self._max_seconds)), self._model.config
        )
        attempts = [preparer.sampling(each, seed) for each in params.attempts()]
        decoder = WindowDecoder(self._model, recording, params, params.language or None, attempts)
        blank = Transcript(preparer.request_id(name), "", None, recording.duration, [], False)
        return Transcription(blank, decoder, sequence_for)

    @contextmanager
    def holding(self, seconds: float) -> Iterator[None]:
        """Counts a recording while it is in memory. Raises `OverloadedError`."""
        most = _LONGEST_RECORDINGS_HELD * self._max_seconds
        with self._lock:
            if self._held_seconds + seconds > most:
                raise OverloadedError(
                    f"the queue is full: unfinished requests would hold over {most:g} seconds of "
                    f"sound, {_LONGEST_RECORDINGS_HELD} times max_audio_seconds; try again later"
                )
            self._held_seconds += seconds
        try:
            yield
        finally:
            with self._lock:
                self._held_seconds -= seconds

    def _sequence(self, priority: int, round_: Round) -> EngineRequest:
        sequence = EngineRequest(
            self._preparer.sequence_id(),
            tuple(round_.prompt),
            round_.max_tokens,
            round_.sampling,
            frozenset({self._model.vocabulary.end}),
            logprobs=0,
            priority=priority,
        )
        return after_window(sequence, round_.window, self._model.config)
