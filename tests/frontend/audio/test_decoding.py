"""Recordings as people have them, against the tones that they were made from."""

import importlib.util
import io
import tempfile
import threading
import wave
from http.server import BaseHTTPRequestHandler, HTTPServer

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


@pytest.mark.parametrize("kind", [tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_a_temporary_file_is_a_binary_file(kind):
    with kind() as file:
        file.write(as_wav(tones(16_000)))
        file.seek(0)
        assert_has_tones(samples_of(file))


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


@pytest.mark.parametrize(
    ("container", "codec", "pictures"),
    [("mp3", "libmp3lame", "png"), ("mp4", "aac", "libx264"), ("webm", "libopus", "libvpx-vp9")],
)
def test_covers_and_video_are_not_decoded(monkeypatch, container, codec, pictures):
    """A small file can hold a picture of gigabytes."""
    file, formats, real_open = io.BytesIO(), [], av.open
    with av.open(file, "w", container) as out:
        video = out.add_stream(pictures, 1, width=64, height=64)
        video.pix_fmt = "rgb24" if pictures == "png" else "yuv420p"
        sound = out.add_stream(codec, 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones(16_000)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        picture = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
        out.mux([*video.encode(picture), *video.encode(), *sound.encode(frame), *sound.encode()])

    def spy(*arguments, **options):
        opened = real_open(*arguments, **options)
        formats.append(opened.streams.video[0].codec_context.format)
        return opened

    monkeypatch.setattr(av, "open", spy)
    assert_has_tones(samples_of(file.getvalue()))
    av.open(io.BytesIO(file.getvalue())).close()
    if pictures == "png":  # Only decoding tells its format.
        assert [each is None for each in formats] == [True, False]


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    (tmp_path / "other.wav").write_bytes(as_wav(tones(16_000)))
    (tmp_path / "list").write_text("ffconcat version 1.0\nfile other.wav\n")
    monkeypatch.chdir(tmp_path)
    with av.open("list") as container:
        assert next(container.decode(audio=0)).samples
    with pytest.raises(InvalidRequestError, match="is not WAV, MP3"):
        samples_of("list")


def test_a_playlist_cannot_fetch_a_url(tmp_path, monkeypatch):
    fetched, sound = [], encoded(tones(16_000), 16_000, "adts", "aac")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(sound)

    monkeypatch.delenv("http_proxy", raising=False)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, path = f"http://127.0.0.1:{server.server_port}/a.aac", tmp_path / "list.m3u8"
        path.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
        try:
            for form in (path, path.read_bytes(), url):
                with pytest.raises(InvalidRequestError, match=r"is not WAV, MP3|No such file"):
                    samples_of(form)
            assert not fetched
            with path.open("rb") as file, av.open(file):  # Left to itself, FFmpeg does.
                assert fetched
        finally:
            server.shutdown()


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
        (lambda: ([9000, -9000], 16_000), "up to 32 bits.*got int64"),
        (lambda: io.StringIO("RIFF"), "a binary file"),
        (lambda: "a\0b", "cannot be read from .*null byte"),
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
