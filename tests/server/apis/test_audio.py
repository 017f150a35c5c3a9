"""Transcriptions and translations through OpenAI's client."""

import asyncio
import contextlib
import dataclasses
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support import speech
from tests.support.server import HeldEngine, running_server, wait_until
from tests.support.speech import Reference, as_wav, needs_espeak, speak, warble
from tokenmill import Segment, Transcript
from tokenmill.errors import EngineStoppedError, OverloadedError

PATH = "/v1/audio/transcriptions"
SHORT, LONG = as_wav(warble(1.5)), as_wav(warble(7.3))


@contextlib.contextmanager
def serving(model, *options, **engine_options):
    with (
        running_server(model, *options, **engine_options) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        server.audio = client.audio
        yield server


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    model = speech.write_whisper(tmp_path_factory.mktemp("whisper"))
    options = {"max_audio_bytes": 2**19, "allowed_origins": ("https://friend.example",)}
    with serving(model, options, max_audio_seconds=10) as server:
        yield server


def transcribe(server, file, **fields):
    return server.audio.transcriptions.create(model="tiny", file=file, **fields)


@needs_espeak
def test_a_trained_model_hears_words_and_silence():
    with serving(speech.TINY, quantization="int8") as server:
        reply = transcribe(server, speak("Thousands of people came to watch the football game."))
        assert "people came to watch" in reply.text
        quiet = {"no_speech_threshold": 0.6}
        assert transcribe(server, as_wav(np.zeros(16_000)), extra_body=quiet).text == ""


@needs_espeak
@pytest.mark.slow
@pytest.mark.parametrize("model", [speech.TINY, speech.BASE])
def test_trained_models_give_transformers_transcripts(model):
    reference, german, long = Reference(model), speak(speech.GERMAN, "de"), speak(speech.LONG)
    with serving(model) as server:

        def expected(audio, timestamps, task="transcribe", **options):
            segments = reference.segments(audio, timestamps, task=task, **options)
            words = [[id_ for id_ in ids if id_ < 50257] for *_, ids in segments]
            return segments, server.llm.tokenizer.batch_decode(words)

        segments, texts = expected(long, True)
        reply = transcribe(server, long, response_format="verbose_json")
        assert (reply.language, reply.text) == ("english", "".join(texts).strip())
        assert [each.text for each in reply.segments] == texts
        for each, (start, end, _) in zip(reply.segments, segments, strict=True):
            assert (each.start, each.end) == pytest.approx((start, min(end, reply.duration)))
        assert "new library near the river" in reply.text
        assert reply.segments[-1].seek > 0
        assert transcribe(server, german).text == expected(german, False)[1][0].strip()
        if model == speech.BASE:
            reply = server.audio.translations.create(model="tiny", file=german)
            assert reply.text == expected(german, False, "translate")[1][0].strip()
            short = speak(speech.SHORT)
            assert transcribe(server, short).text == expected(short, False)[1][0].strip()


@needs_espeak
@pytest.mark.slow
def test_every_format_is_understood_at_int8():
    samples = speech.samples_of(speak("Thousands of people came to watch the football game."))
    formats = {
        "mp3": "libmp3lame",
        "flac": "flac",
        "ogg": "libopus",
        "ipod": "aac",
        "webm": "libopus",
    }
    with serving(speech.BASE, quantization="int8") as server:
        for container, codec in formats.items():
            file = speech.encoded(samples, 16_000, container, codec, "stereo")
            assert "people came to watch the football" in transcribe(server, file).text


def test_the_five_formats_agree(whisper):
    verbose = transcribe(whisper, LONG, response_format="verbose_json", language="de")
    assert (verbose.language, verbose.duration, verbose.usage.seconds) == ("german", 7.3, 8)
    assert "".join(each.text for each in verbose.segments).strip() == verbose.text
    assert transcribe(whisper, LONG, language="de").text == verbose.text
    assert transcribe(whisper, LONG, language="de", response_format="text") == verbose.text + "\n"
    spans = [(s.start, max(s.end, s.start + 0.001)) for s in verbose.segments if s.text]
    times = [f"{time:06.3f}" for span in spans for time in span]
    for kind, point in (("srt", ","), ("vtt", ".")):
        text = transcribe(whisper, LONG, language="de", response_format=kind)
        assert re.findall(r"00:00:(\d\d.\d{3})", text) == [t.replace(".", point) for t in times]
    other = whisper.audio.translations.create(
        model="tiny", file=LONG, response_format="verbose_json"
    )
    assert (other.task, other.language) == ("translate", "english")
    assert other.segments[0].avg_logprob != verbose.segments[0].avg_logprob


def test_no_text_can_break_a_subtitle_file():
    cues = [(0, 1, " "), (59.9996, 3661.5, " a\n\n<b> ---> & c")]
    segments = [Segment(*cue, [], 0, 0, 0, 0, None) for cue in cues]
    transcript = Transcript("", "", "en", 4000, segments, True)
    assert transcript.as_srt() == "1\n00:01:00,000 --> 01:01:01,500\na <b> -> & c\n\n"
    instant = dataclasses.replace(transcript, segments=[Segment(2, 2, "a", [], 0, 0, 0, 0, None)])
    assert "00:00:02.000 --> 00:00:02.001" in instant.as_vtt()
    assert transcript.as_vtt() == (
        "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\na &lt;b&gt; ---&gt; &amp; c\n\n"
    )


@pytest.mark.parametrize("file", [SHORT, LONG], ids=["short", "long"])
def test_a_stream_adds_up_to_the_transcript(whisper, file):
    text = transcribe(whisper, file).text
    assert text
    with HeldEngine() as engine, transcribe(whisper, file, stream=True) as stream:
        engine.step_until(lambda: sum(map(len, engine.outputs)) >= 40)
        first = next(stream)  # While the engine is held.
        engine.step_until(lambda: not whisper.llm.num_unfinished)
        *deltas, done = first, *stream
    assert {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert (done.type, done.text) == ("transcript.text.done", text)
    assert "".join(delta.delta for delta in deltas) == text != first.delta


def test_requests_share_steps_and_count_once(whisper):
    files = [as_wav(warble(3, seed)) for seed in range(3)]
    alone, before = [transcribe(whisper, file).text for file in files], whisper.metrics()
    with ThreadPoolExecutor(3) as threads, HeldEngine() as engine:
        replies = [threads.submit(transcribe, whisper, file) for file in files]
        wait_until(lambda: len(whisper.llm._engine._readers) == 3)
        engine.step_until(lambda: not whisper.llm.num_unfinished)
    assert [reply.result().text for reply in replies] == alone
    assert max(map(len, engine.outputs)) == 3
    key = "request_success_total", "stop"
    assert whisper.metrics()[key] - before[key] == 3


def test_metrics_count_the_prompt_of_every_window(whisper):
    before = whisper.metrics()
    reply = transcribe(whisper, LONG, language="de", response_format="verbose_json")
    windows, after = len({segment.seek for segment in reply.segments}), whisper.metrics()
    assert windows >= 4
    # A window's 112 positions come before the question of silence, and before the text's start.
    for name in ("prompt_tokens_total", "request_prompt_tokens_sum"):
        assert after[name] - before[name] == windows * (112 + 1 + 112 + 3)


def test_a_client_that_leaves_ends_its_request(whisper):
    with HeldEngine() as engine:
        transcribe(whisper, LONG, stream=True).close()
        wait_until(lambda: not whisper.llm.num_unfinished)
    wait_until(lambda: whisper.llm.stats().num_free_blocks == whisper.llm.stats().num_blocks)
    assert not engine.outputs


def test_unfinished_sound_is_bounded_and_can_be_aborted(whisper):
    async def run(llm):
        streams = [llm.transcribe_stream(warble(9.5), None, "held") for _ in range(9)]
        with HeldEngine():
            for stream in streams[:8]:
                assert (await anext(stream)).duration == 9.5
            with pytest.raises(OverloadedError, match="over 80 seconds of sound"):
                await anext(streams[8])
            await llm.abort("held")
        for stream in streams[:8]:
            with pytest.raises(EngineStoppedError, match="aborted"):
                [each async for each in stream]
        assert (await llm.transcribe(warble(9.5))).finished

    asyncio.run(run(whisper.llm))


@pytest.mark.parametrize(
    ("file", "fields", "status", "param", "cause"),
    [
        (b"RIFF", {}, 400, "file", "file is damaged, or is not WAV"),
        (b"RIFF", {"stream": "true"}, 400, "file", "file is damaged"),
        (as_wav(warble(11)), {}, 400, "file", "max_audio_seconds"),
        (bytes(2**19), {}, 413, None, "--max-audio-bytes"),
        (SHORT, {"model": "whisper-1"}, 404, "model", "does not exist"),
        (SHORT, {"language": "fr"}, 400, "language", "knows only de, en, yue"),
        (SHORT, {"temperature": "-1"}, 400, "temperature", "from 0 to"),
        (SHORT, {"temperature": "nan"}, 400, "temperature", "finite"),
        (SHORT, {"max_completion_tokens": "0"}, 400, "max_completion_tokens", "at least 1"),
        (SHORT, {"response_format": "diarized_json"}, 400, "response_format", "'srt'"),
        (SHORT, {"response_format": "srt", "stream": "true"}, 400, "stream", "only text"),
        (SHORT, {"timestamp_granularities[]": "word"}, 400, "timestamp_granularities", "not timed"),
        (SHORT, {"timestamp_granularities": "word"}, 400, "timestamp_granularities", "not timed"),
        (SHORT, {"temperature[0]": "-1", "temperature[1]": "0"}, 400, "temperature", "from 0 to"),
        (SHORT, {"include[]": "logprobs"}, 400, "include", "avg_logprob"),
        (SHORT, {"use_beam_search": "true"}, 400, "use_beam_search", "leave it out"),
        (SHORT, {"to_language": "de"}, 400, "to_language", "only be 'en'"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_refusals(whisper, file, fields, status, param, cause):
    response = whisper.http.post(PATH, files={"file": file}, data=fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert cause in error["message"]


def test_bodies_and_origins(whisper):
    def post(**request):
        return whisper.http.post(PATH, **request)

    files, form = {"file": SHORT}, {"content-type": "multipart/form-data; boundary=x"}
    harmless = {"language": "", "n": "1", "use_beam_search": "False", "temperature": ["0", "0.4"]}
    assert post(files=files, data=harmless).json()["text"] == transcribe(whisper, SHORT).text
    assert post(json={}).status_code == 415
    assert "not a valid form" in post(content=b"?", headers=form).text
    assert "file is required" in post(files={"audio": SHORT}).text
    assert "file must be an upload" in post(files={"file": (None, "/etc/hostname")}).text
    for origin, status in (("https://friend.example", 200), ("https://other.example", 403)):
        headers = {"origin": origin, "sec-fetch-site": "cross-site"}
        assert post(files=files, headers=headers).status_code == status


def test_an_upload_needs_no_disk(tmp_path, monkeypatch):
    with serving(speech.write_whisper(tmp_path)) as server:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
        file = as_wav(np.zeros((2**20, 1)), 768_000)
        assert transcribe(server, file, response_format="verbose_json").duration > 1.36


def test_each_kind_of_model_refuses_the_other_kind_of_request(whisper, server):
    assert PATH in whisper.refusal("/v1/completions", prompt="Hello")["message"]
    messages = [{"role": "user", "content": "Hello"}]
    assert PATH in whisper.refusal("/v1/chat/completions", messages=messages)["message"]
    assert "transcribes speech" in whisper.refusal("/v1/embeddings", input="Hello")["message"]
    assert "load a Whisper model" in server.http.post(PATH, files={"file": SHORT}).text
    (card,) = whisper.http.get("/v1/models").json()["data"]
    assert (card["task"], card["input_modalities"]) == ("transcribe", ["audio"])
