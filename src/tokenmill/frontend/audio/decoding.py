"""From a file or an array to mono samples at Whisper's rate."""

import importlib.util
import io
import itertools
import math
import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tokenmill.backends.batch import Floats
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.cancellation import check_cancelled

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from av.container import InputContainer

SAMPLE_RATE = 16_000

_CONTAINERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,amr,asf,mpeg"
"""FFmpeg's names. It knows others, such as playlists, that would have it open files and URLs."""
_ESTIMATE_DURATIONS = ("mp3", "aac", "amr")
"""Without an index, FFmpeg guesses from the bit rate at the start."""
_RATES = range(1_000, 768_001)
_MOST_DAMAGE = 0.02
"""The share of packets that may be undecodable, as a tag or a cut-off end is, beside the first."""


@runtime_checkable
class _Readable(Protocol):
    """Temporary files and many others derive from none of `io`'s classes."""

    def read(self) -> object: ...


class DurationLimit(NamedTuple):
    seconds: float
    source: str = "max_audio_seconds allows"

    def check(self, seconds: float) -> None:
        if seconds > self.seconds:
            raise _refusal(f"is longer than the {self.seconds:g} seconds that {self.source}")


def read_audio(audio: object, limit: DurationLimit) -> Floats:
    """`audio` should be an `Audio`. Raises `InvalidRequestError`."""
    match audio:
        case np.ndarray():
            samples = _from_array(audio, SAMPLE_RATE, limit)
        case (array, numbers.Real() as rate) if isinstance(array, np.ndarray | list):
            samples = _from_array(array, float(rate), limit)
        case bytes() | bytearray() | memoryview():
            samples = _from_file(io.BytesIO(audio), limit)
        case str() | os.PathLike():
            with _open(audio) as file:
                samples = _from_file(file, limit)
        case _Readable() if not isinstance(audio, io.TextIOBase) and isinstance(
            content := audio.read(), bytes
        ):
            samples = _from_file(io.BytesIO(content), limit)
        case _:
            raise _refusal(
                "must be a path, bytes, a binary file, an array of samples at 16 kHz, or a tuple "
                f"(array, rate), got {reprlib.repr(audio)}"
            )
    if not len(samples):
        raise _refusal("holds no sound: it has no samples")
    if not np.abs(samples).max() < 2**32:  # So that no power overflows.
        raise _refusal("has samples that are infinite or not numbers")
    return samples


def _open(path: str | os.PathLike[str]) -> IO[bytes]:
    try:
        return Path(path).expanduser().open("rb")
    except (OSError, ValueError, RuntimeError) as error:  # Also a NUL, or an unknown `~user`.
        cause = error.strerror if isinstance(error, OSError) else error
        raise _refusal(f"cannot be read from {os.fspath(path)!r}: {cause}") from None


def _from_array(given: object, rate: float, limit: DurationLimit) -> Floats:
    array = np.asarray(given)
    # Python's integers become int64, at whose full scale any recording would be silent.
    if array.dtype.kind not in "fi" or array.dtype == np.int64 or array.ndim not in (1, 2):
        raise _refusal(
            "must hold floats or signed integers of up to 32 bits, in one dimension or with a "
            f"second for channels, got {array.dtype} of shape {array.shape}"
        )
    if rate % 1 or int(rate) not in _RATES:
        raise _refusal(f"needs a whole rate from {_RATES[0]} to {_RATES[-1]} Hz, got {rate:g}")
    limit.check(max(array.shape) / rate)
    samples = array.astype(np.float32)
    if array.dtype.kind == "i":
        samples /= 2 ** (8 * array.itemsize - 1)
    if samples.ndim == 2 and samples.size:
        samples = samples.mean(axis=samples.shape.index(min(samples.shape)))
    if rate == SAMPLE_RATE or not samples.size:
        return samples.ravel()
    _require_av()
    from av import AudioFrame

    frame = AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = int(rate)
    return _resample([frame], DurationLimit(math.inf))


def _from_file(file: IO[bytes], limit: DurationLimit) -> Floats:
    _require_av()
    import av

    try:
        with av.open(
            file,
            "r",
            container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"},
            options={"max_pixels": "1"},  # Or opening would decode any cover or video, however big.
            metadata_errors="ignore",
        ) as container:
            if not container.streams.audio:
                raise _refusal("has no sound track")
            if container.duration and container.format.name not in _ESTIMATE_DURATIONS:
                limit.check(container.duration / av.time_base)
            return _resample(_decode(container, container.streams.audio[0]), limit)
    except av.FFmpegError as error:
        raise _refusal(
            f"is damaged, or is not WAV, MP3, FLAC, Ogg, M4A or WebM ({error.strerror})"
        ) from None


def _decode(container: "InputContainer", stream: "AudioStream") -> Iterator["AudioFrame"]:
    import av

    count = damaged = 0
    for packet in container.demux(stream):
        check_cancelled()
        count += 1
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            damaged += 1
    if damaged > 1 + _MOST_DAMAGE * count:
        raise _refusal(f"is damaged: {damaged} of its {count} packets cannot be decoded")


def _resample(frames: Iterable["AudioFrame"], limit: DurationLimit) -> Floats:
    from av import AudioResampler

    pieces, count = [np.zeros(0, np.float32)], 0
    # Files that were joined may change their rate or their channels on the way.
    for (rate, *_), alike in itertools.groupby(
        frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)
    ):
        if rate not in _RATES:
            raise _refusal(f"needs a rate from {_RATES[0]} to {_RATES[-1]} Hz, got {rate}")
        # FFmpeg's own mix of float channels would be louder than their mean.
        resampler = AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in itertools.chain(alike, [None]):
            for second in resampler.resample(frame):
                channels = second.to_ndarray().reshape(second.samples, -1).T
                pieces.append(np.ascontiguousarray(channels).mean(axis=0, dtype=np.float32))
                count += second.samples
                limit.check(count / SAMPLE_RATE)
    return np.concatenate(pieces)


def _require_av() -> None:
    if not importlib.util.find_spec("av"):
        raise _refusal("can be decoded or resampled only with PyAV: pip install 'tokenmill[audio]'")


def _refusal(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"audio {cause}", "audio")
