"""What a request for a transcript takes, and what it gives."""

import dataclasses
import html
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.fields import mistyped_fields, simplify_fields
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.prompts import check_unicode
from tokenmill.frontend.types.sampling_params import SamplingParams

Samples: TypeAlias = NDArray[np.floating | np.signedinteger]
Audio: TypeAlias = str | os.PathLike[str] | bytes | IO[bytes] | Samples | tuple[Samples, float]
"""A file by its path, content or handle; samples at 16 kHz; or samples with their rate. Public."""

_MOST_TEMPERATURES = 16


@dataclass(kw_only=True, slots=True)
class TranscriptionParams:
    """How to turn a recording into text. The defaults are Transformers'. Public."""

    language: str | None = None
    """What is spoken, as a code or an English name. By default the first 30 seconds tell."""
    task: Literal["transcribe", "translate"] = "transcribe"
    """`translate` writes English."""
    timestamps: bool = False
    """Cut the text into timed segments. A recording of over 30 seconds always is."""
    prompt: str = ""
    """Text that seems to come before each window, to suggest spellings and a style."""
    condition_on_prev_tokens: bool = False
    """Let each window see the transcript so far, after `prompt`."""

    temperature: float | Sequence[float] = 0.0
    """With several, a window that fails a threshold is decoded again at the next."""
    compression_ratio_threshold: float | None = None
    """A window fails if zlib shrinks its text by more than this, as it does a repetition."""
    logprob_threshold: float | None = None
    """A window fails if the mean logprob of its tokens is below this."""
    no_speech_threshold: float | None = None
    """Skip a window that is likelier than this to be silent, unless it meets
    `logprob_threshold`."""

    max_tokens: int | None = None
    """For each window. By default, what the context has room for."""
    seed: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def __post_init__(self) -> None:
        simplify_fields(self)
        for name, complaint in mistyped_fields(self):
            raise InvalidRequestError(complaint, name)
        check_unicode(self.prompt, "prompt")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InvalidRequestError(
                f"max_tokens must be at least 1, got {self.max_tokens}", "max_tokens"
            )
        if isinstance(self.temperature, Sequence):
            self.temperature = tuple(self.temperature)
            if not 1 <= len(self.temperature) <= _MOST_TEMPERATURES:
                raise InvalidRequestError(
                    f"temperature takes 1 to {_MOST_TEMPERATURES} numbers", "temperature"
                )
        self.attempts()

    def attempts(self) -> list[SamplingParams]:
        """The settings for each temperature."""
        given = self.temperature
        return [
            SamplingParams(
                temperature=temperature,
                max_tokens=self.max_tokens,
                seed=self.seed,
                top_k=self.top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                repetition_penalty=self.repetition_penalty,
                frequency_penalty=self.frequency_penalty,
                presence_penalty=self.presence_penalty,
            )
            for temperature in (given if isinstance(given, Sequence) else [given])
        ]

    def clone(self) -> Self:
        """An independent copy, checked anew."""
        return dataclasses.replace(self)


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of speech. The fields from `seek` on describe its whole window. Public."""

    start: float
    """In seconds, like `end`."""
    end: float
    text: str
    """With its leading space."""
    token_ids: list[int]
    """With the timestamp tokens."""
    seek: int
    """Where the window starts, in hundredths of a second."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None
    """Measured only under `timestamps` or `no_speech_threshold`."""


@dataclass(frozen=True, slots=True)
class Transcript:
    """Public. In a stream, each one's text and segments begin with those of the one before."""

    request_id: str
    text: str
    language: str | None
    """A code such as `de`. None until it has been detected."""
    duration: float
    """Of the recording, in seconds."""
    segments: list[Segment]
    finished: bool

    def as_srt(self) -> str:
        cues = enumerate(self._cues(","), 1)
        # SubRip has no escapes, and a reader takes any line with an arrow for a cue's times.
        return "".join(
            f"{n}\n{times}\n{re.sub('--+>', '->', text)}\n\n" for n, (times, text) in cues
        )

    def as_vtt(self) -> str:
        cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in self._cues("."))
        return "".join(("WEBVTT\n\n", *cues))

    def _cues(self, point: str) -> list[tuple[str, str]]:
        """Each on one line, since an empty line would end it. WebVTT needs it to last a while."""
        cues = []
        for segment in self.segments:
            start, end = round(1000 * segment.start), round(1000 * segment.end)
            if text := " ".join(segment.text.split()):
                cues.append(
                    (f"{_clock(start, point)} --> {_clock(max(end, start + 1), point)}", text)
                )
        return cues


def _clock(milliseconds: int, point: str) -> str:
    whole, thousandths = divmod(milliseconds, 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
