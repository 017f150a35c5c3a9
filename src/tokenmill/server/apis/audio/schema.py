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
_Granularities = Annotated[
    list[Literal["segment", "word"]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
"""A form cannot tell a list of one from its item."""


class AudioRequest(RequestModel):
    file: _Upload = Field(repr=False)
    """WAV, MP3, FLAC, Ogg, M4A or WebM, at any rate. Its name and type do not matter."""
    model: str | None = None
    """By default, the model that is served."""
    language: str | None = None
    """What is spoken, as a code such as `de`. By default the first 30 seconds tell."""
    prompt: str | None = None
    """Text that seems to come before each window, to suggest spellings and a style."""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    """`verbose_json`, `srt` and `vtt` have timestamps."""
    timestamp_granularities: _Granularities | None = None
    """Only `segment` is supported."""
    stream: bool = False
    """For `json` and `text`."""
    temperature: float | list[float] = 0.0
    """With several, a window that fails a threshold is decoded again at the next."""
    compression_ratio_threshold: float | None = None
    """A window fails if zlib shrinks its text by more than this, as it does a repetition."""
    logprob_threshold: float | None = None
    """A window fails if the mean logprob of its tokens is below this."""
    no_speech_threshold: float | None = None
    """Skip a window that is likelier than this to be silent, unless it meets
    `logprob_threshold`."""
    condition_on_prev_tokens: bool | None = None
    """Let each window see the transcript so far."""
    max_completion_tokens: int | None = None
    """For each window."""
    to_language: str | None = None
    """Only English, and only for a translation."""
    seed: int | None = None
    """The same seed and request give the same transcript."""
    top_k: int | None = None
    """Keep only this many of the likeliest tokens."""
    top_p: float | None = None
    """Keep the fewest likeliest tokens whose probabilities add up to this."""
    min_p: float | None = None
    """Drop the tokens whose probability is under this share of the likeliest one's."""
    repetition_penalty: float | None = None
    """Above 1, it makes a window's tokens less likely to come again."""
    frequency_penalty: float | None = None
    """Taken off a token's logit for each time that the window has it."""
    presence_penalty: float | None = None
    """Taken off the logit of each token that the window has."""
    priority: int = 0
    """Lower runs sooner. Needs `--scheduling-policy priority`."""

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
    """The recording's length, rounded up."""


class TimedSegment(TypedDict):
    id: int
    """Its place among the segments."""
    seek: int
    """Where its window starts, in hundredths of a second."""
    start: float
    """In seconds."""
    end: float
    """In seconds."""
    text: str
    """What is said."""
    tokens: list[int]
    """Their ids."""
    temperature: float
    """At which its window was decoded."""
    avg_logprob: float
    """The mean over its window's tokens."""
    compression_ratio: float
    """How much zlib shrinks its window's text. A repetition gives a high one."""
    no_speech_prob: float | None
    """The probability that its window is silent."""


class AudioReply(TypedDict):
    """The optional fields are those of `verbose_json`."""

    text: str
    """The whole transcript."""
    usage: DurationUsage
    """How much audio it took."""
    task: NotRequired[str]
    """`transcribe` or `translate`."""
    language: NotRequired[str]
    """The English name of the text's language."""
    duration: NotRequired[float]
    """Of the recording, in seconds."""
    segments: NotRequired[list[TimedSegment]]
    """The transcript in timed pieces."""
