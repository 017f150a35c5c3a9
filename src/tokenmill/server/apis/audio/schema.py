"""The forms of `/v1/audio/*`, and their replies."""

from typing import Annotated, Literal, NotRequired

from pydantic import BeforeValidator, Field, WithJsonSchema
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.field_rules import accepting
from tokenmill.frontend.types.transcription import TranscriptionParams
from tokenmill.server.apis.common.wire import RequestModel, refusing

_OFF = ("false", "False", "0")
_SHARED_FIELDS = {
    "language",
    "prompt",
    "condition_on_prev_tokens",
    "compression_ratio_threshold",
    "logprob_threshold",
    "no_speech_threshold",
    "seed",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
}
"""`TranscriptionParams` has these under the same names."""


def _check_upload(value: object) -> object:
    if not isinstance(value, bytes):
        raise PydanticCustomError("upload", "must be an upload, as with curl -F file=@speech.wav")
    return value


_Upload = Annotated[
    bytes, BeforeValidator(_check_upload), WithJsonSchema({"type": "string", "format": "binary"})
]


class AudioRequest(RequestModel):
    file: _Upload = Field(repr=False)
    """WAV, MP3, FLAC, Ogg, M4A or WebM, at any rate. Its name and type do not matter."""
    model: str | None = None
    language: str | None = None
    """What is spoken, as a code such as `de`. By default the first 30 seconds tell."""
    prompt: str | None = None
    """Text that seems to come before each window, to suggest spellings and a style."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] | None = None
    """Only `segment` is supported."""
    stream: bool = False
    """For `json` and `text`."""
    temperature: float | list[float] = 0.0
    """With several, a window that fails a threshold is decoded again at the next."""
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None
    condition_on_prev_tokens: bool | None = None
    """Let each window see the transcript so far."""
    max_completion_tokens: int | None = None
    """For each window."""
    to_language: str | None = None
    """Only English, and only for a translation."""
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    priority: int = 0

    ignored = frozenset({"user"})
    refused = {  # noqa: RUF012
        **accepting(
            "Whisper counts seconds, which a stream leaves out",
            "stream_include_usage",
            "stream_continuous_usage_stats",
        ),
        **refusing("put the words in prompt", hotwords=(), keywords=()),
        **refusing("name one in language", languages=()),
        **refusing("verbose_json has each window's avg_logprob", include=()),
        **refusing("windows are cut at the model's timestamps", chunking_strategy=("auto",)),
        **refusing(
            "Whisper does not tell speakers apart",
            known_speaker_names=(),
            known_speaker_references=(),
        ),
        **refusing(
            n=("1",),
            length_penalty=("1", "1.0"),
            use_beam_search=_OFF,
            ignore_eos=_OFF,
            include_stop_str_in_output=_OFF,
            watermarking=_OFF,
            transcript_mode=(),
            vllm_xargs=(),
        ),
    }

    def params(self, task: Literal["transcribe", "translate"]) -> TranscriptionParams:
        timestamps = self.response_format not in ("json", "text")
        if "word" in (self.timestamp_granularities or ()):
            raise InvalidRequestError(
                "timestamp_granularities can only be 'segment'; words are not timed",
                "timestamp_granularities",
            )
        if self.stream and timestamps:
            raise InvalidRequestError(
                f"stream sends only text, so response_format cannot be {self.response_format!r}",
                "stream",
            )
        if self.to_language not in (None, "en" if task == "translate" else self.language):
            raise InvalidRequestError(
                "to_language can only be 'en', at /v1/audio/translations", "to_language"
            )
        return TranscriptionParams(
            task=task,
            timestamps=timestamps,
            temperature=self.temperature,
            max_tokens=self.max_completion_tokens,
            **self.model_dump(include=_SHARED_FIELDS, exclude_none=True),
        )


class DurationUsage(TypedDict):
    type: Literal["duration"]
    seconds: int


class TimedSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None


class AudioReply(TypedDict):
    """The optional fields are those of `verbose_json`."""

    text: str
    usage: DurationUsage
    task: NotRequired[str]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TimedSegment]]
