"""Recordings as people have them, against the tones that they were made from."""

import importlib.util
import io
import wave

import av
import numpy as np
import pytest

from tests.support.speech import as_wav, encoded, samples_of
from tokenmill.errors import InvalidRequestError


def tones(rate, seconds=1):
    times = np.arange(rate * seconds) / rate
    return (0.3 * np.sin(880 * np.pi * times) + 0.1 * np.sin(3000 * np.pi * times)).astype("f4")


def assert_has_tones(samples, seconds=1, gain=1.0):
    """Lossy codecs add some silence, and shift the phases."""
    assert 0 <= len(samples) / 16_000 - seconds < 0.1
    levels = np.abs(np.fft.rfft(samples[4000:12_000])) / 4000
    assert levels[[220, 750]] == pytest.approx([0.3 * gain, 0.1 * gain], rel=0.07)
    assert np.delete(levels, [220, 750]).max() < 0.01


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s16le", 16_000, "mono"),
        ("wav", "pcm_u8", 11_025, "mono"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_s24le", 96_000, "stereo"),
        ("wav", "pcm_f32le", 48_000, "7.1"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("flac", "flac", 22_050, "mono"),
        ("ogg", "libopus", 48_000, "stereo"),
        ("ipod", "aac", 44_100, "stereo"),
        ("ipod", "alac", 32_000, "mono"),
        ("webm", "libopus", 48_000, "mono"),
    ],
)
def test_every_format_gives_the_same_sound(container, codec, rate, layout):
    assert_has_tones(samples_of(encoded(tones(rate), rate, container, codec, layout)))


def test_a_file_at_16_khz_keeps_every_sample(tmp_path):
    data = as_wav(tones(16_000))
    (path := tmp_path / "名前 1.bin").write_bytes(data)
    with wave.open(io.BytesIO(data)) as file, path.open("rb") as handle:
        exact = np.frombuffer(file.readframes(16_000), "<i2")
        for form in (data, bytearray(data), path, str(path), handle, io.BytesIO(data), exact):
            np.testing.assert_array_equal(samples_of(form), exact / 32768)


def test_channels_are_averaged_whichever_axis_they_lie_on():
    stereo = np.stack([tones(44_100), np.zeros(44_100)], axis=1)
    for form in (as_wav(stereo, 44_100), (stereo, 44_100), (stereo.T, 44_100.0)):
        assert_has_tones(samples_of(form), gain=0.5)


def test_files_that_were_streamed_tagged_joined_or_cut_off():
    wav, mp3 = as_wav(tones(16_000)), encoded(tones(44_100), 44_100, "mp3", "libmp3lame")
    assert_has_tones(samples_of(wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]))
    assert_has_tones(samples_of(mp3 + b"TAG" + b"\xe9" * 125))
    assert len(samples_of(wav[:-1001])) == 16_000 - 501
    other = encoded(tones(22_050), 22_050, "mp3", "libmp3lame", "stereo")
    assert_has_tones(samples_of(mp3 + other)[-17_000:])
    assert len(samples_of(mp3 + other)) >= 31_000


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(as_wav(tones(16_000)))
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile other.wav\n")
    monkeypatch.chdir(tmp_path)
    with av.open("list") as container:
        assert next(container.decode(audio=0)).samples
    with pytest.raises(InvalidRequestError, match="is not WAV, MP3"):
        samples_of("list")


def damaged():
    data = bytearray(encoded(tones(44_100, 2), 44_100, "ipod", "aac"))
    data[2000:8000] = b"\x55" * 6000
    return bytes(data)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is not WAV, MP3"),
        (lambda: b"<html>Not found</html>", "is not WAV, MP3"),
        (lambda: as_wav(tones(16_000))[:44], "no samples"),
        (damaged, r"is damaged: \d+ of its"),
        (lambda: as_wav(tones(8000, 4), 8000), "longer than the 3 seconds that max_audio_seconds"),
        (lambda: encoded(tones(8000, 5), 8000, "mp3", "libmp3lame"), "longer than the 3 seconds"),
        (lambda: tones(16_000, 4), "longer than the 3 seconds"),
        (lambda: as_wav(np.zeros(2), 1), "needs a rate from 1000"),
        (lambda: (tones(100), 0), "needs a whole rate"),
        (lambda: np.array([0, np.nan]), "infinite or not numbers"),
        (lambda: np.zeros(9, np.uint8), "floats or signed integers"),
        (lambda: np.zeros((2, 0)), "no samples"),
        (lambda: "no/such.wav", "'no/such.wav': No such file"),
        (lambda: None, "must be a path"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        samples_of(make(), max_seconds=3)
    assert caught.value.param == "audio"


def test_without_pyav_only_samples_at_16_khz_work(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert len(samples_of(tones(16_000))) == 16_000
    with pytest.raises(InvalidRequestError, match=r"pip install 'tokenmill\[audio\]'"):
        samples_of(as_wav(tones(16_000)))
