"""Whisper's log-mel spectrogram, and its windows as the engine takes them."""

import functools
import hashlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenmill.backends.batch import Floats
from tokenmill.config.sections import SpeechConfig
from tokenmill.frontend.audio.decoding import SAMPLE_RATE
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.messages.media import Media, MediaDigest

_FRAME_SIZE = 400
_HOP = 160
FRAMES_PER_SECOND = SAMPLE_RATE // _HOP
_FRAMES_AT_ONCE = 256
"""Their spectra stay in a core's cache."""
_LEAST_POWER = 1e-10
_DECADES = 8
"""How far below the recording's peak a band may lie."""


class Spectrogram:
    """Of a whole recording, since its peak sets the floor of every window."""

    def __init__(self, samples: Floats, config: SpeechConfig) -> None:
        self.duration = len(samples) / SAMPLE_RATE
        self.num_frames = max(1, len(samples) // _HOP)
        """Without the silence that fills a short recording up to a window."""
        self._config = config
        self._frames = log_mel(samples, config.num_mels, config.num_frames)
        self._hash = hashlib.sha256(self._frames.data)

    def window(self, seek: int) -> Media:
        """From this frame on. Near the end, it has fewer frames than the tower takes."""
        digest, rows = self._hash.copy(), self._config.num_rows
        digest.update(seek.to_bytes(8))
        frames = self._frames[seek : seek + self._config.num_frames]
        return Media(MediaDigest(digest.digest()), rows, rows, data=frames)


def log_mel(samples: Floats, num_mels: int, least_frames: int) -> Floats:
    """[frames, mels]. Silence is added to the samples until they make `least_frames`."""
    if (missing := least_frames * _HOP - len(samples)) > 0:
        samples = np.pad(samples, (0, missing))
    frames = sliding_window_view(np.pad(samples, _FRAME_SIZE // 2, "reflect"), _FRAME_SIZE)
    frames = frames[::_HOP][:-1]
    taper = np.hanning(_FRAME_SIZE + 1)[:-1].astype(np.float32)
    bins, weights, starts = _mel_filters(num_mels)
    bands = np.zeros((len(frames), num_mels), np.float32)
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        check_cancelled()
        some = slice(first, first + _FRAMES_AT_ONCE)
        if frames[some].any():
            spectra = np.fft.rfft(frames[some] * taper)
            powers = np.square(spectra.real) + np.square(spectra.imag)
            # Not BLAS, whose threads would compete with the engine's, and may reorder sums.
            np.add.reduceat(powers[:, bins] * weights, starts, axis=1, out=bands[some])
    np.log10(np.maximum(bands, _LEAST_POWER, out=bands), out=bands)
    np.maximum(bands, bands.max() - _DECADES, out=bands)
    bands += 4
    bands /= 4
    return bands


@functools.cache
def _mel_filters(count: int) -> tuple[list[int], Floats, list[int]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz and 15 mels.

    Returns their frequency bins one filter after another, the weights, and each filter's start.
    """
    per_mel, highest = np.log(6.4) / 27, SAMPLE_RATE / 2
    mels = np.linspace(0, 15 + np.log(highest / 1000) / per_mel, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(per_mel * (mels - 15)))
    frequencies = np.linspace(0, highest, _FRAME_SIZE // 2 + 1)
    bins, weights, starts = list[int](), list[float](), list[int]()
    for low, peak, high in sliding_window_view(edges, 3):
        triangle = np.interp(frequencies, (low, peak, high), (0, 2 / (high - low), 0))
        used = np.flatnonzero(triangle).tolist() or [0]
        starts.append(len(bins))
        bins += used
        weights += triangle[used].tolist()
    return bins, np.array(weights, np.float32), starts
