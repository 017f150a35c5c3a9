"""The spectrogram against Transformers' feature extractor."""

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from tests.support.speech import warble
from tokenmill.config.sections import SpeechConfig
from tokenmill.frontend.audio.spectrogram import Spectrogram


@pytest.mark.parametrize(("mels", "seconds"), [(80, 0.005), (80, 30), (128, 4.321), (80, 41.007)])
def test_windows_are_slices_of_transformers_features(mels, seconds):
    samples = warble(seconds)
    samples += np.random.default_rng(0).normal(0, 0.01, len(samples)).astype(np.float32)
    options = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    extracted = WhisperFeatureExtractor(mels)(samples, sampling_rate=16_000, **options)
    expected, recording = (
        extracted.input_features[0].T,
        Spectrogram(samples, SpeechConfig(mels, 1500)),
    )
    windows = {seek: recording.window(seek) for seek in (0, 2500)}
    for seek, window in windows.items():
        np.testing.assert_allclose(window.data, expected[seek : seek + 3000], atol=2e-4)
    assert windows[0].digest != windows[2500].digest
