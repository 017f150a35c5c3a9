"""Generated Whispers against Transformers, and against themselves in any batch."""

import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.speech import Reference, warble, write_whisper
from tokenmill import LLM, SamplingParams, TranscriptionParams
from tokenmill.errors import ConfigError, InvalidRequestError

COMMON = {"num_threads": 1, "dtype": "float32", "kv_cache_memory_bytes": 2**22}
SHAPES = {
    "multilingual": {},
    "English-only": {"multilingual": False},
    "large-v3-turbo": {"num_mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1},
    "odd": {"encoder_attention_heads": 4, "decoder_ffn_dim": 40, "max_source_positions": 50},
}
START = "<|startoftranscript|><|de|><|transcribe|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, **COMMON) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


def transcribe(llm, audio, **options):
    return llm.transcribe(audio, TranscriptionParams(**options))[0]


def assert_same_segments(transcript, expected):
    """Transformers repeats the time at which a window was cut, and runs past the recording."""
    actual = [(each.start, each.end, each.token_ids) for each in transcript.segments]
    for (start, end, ids), (*times, its_ids) in zip(actual, expected, strict=True):
        assert its_ids[: len(ids)] == ids
        assert its_ids[len(ids) :] == [] or min(its_ids[-2:]) > 266
        assert [start, end] == pytest.approx(np.minimum(times, transcript.duration))


@pytest.mark.parametrize(
    ("shape", "backend"), [*((shape, "cpu") for shape in SHAPES), ("multilingual", "torch")]
)
def test_logprobs_match_transformers(tmp_path, shape, backend):
    model, audio = write_whisper(tmp_path, **SHAPES[shape]), warble(0.9)
    prompt = {"prompt": START, "multi_modal_data": {"audio": (audio, 16_000)}}
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=3, ignore_eos=True)
    with LLM(model, backend=backend, max_num_batched_tokens=37, **COMMON) as llm:
        (output,) = llm.generate(prompt, params)
        transcript = transcribe(llm, warble(3.1))
    reply, reference = output.outputs[0], Reference(model)
    expected = reference.logprobs(audio, [*output.prompt_token_ids, *reply.token_ids])[2:-1]
    for row, exact in zip(reply.logprobs, expected, strict=True):
        assert [each.logprob for each in row.values()] == pytest.approx(exact[list(row)], abs=0.02)
    task = {} if shape == "English-only" else {"task": "transcribe"}
    assert_same_segments(transcript, reference.segments(warble(3.1), True, **task))


@pytest.mark.parametrize(("prompt", "condition"), [("ab", False), ("ab", True), ("", True)])
def test_windows_prompts_and_timestamps_match_transformers(model, reference, prompt, condition):
    """On the reference backend, since a 16-bit cache can tip a near tie in a random model."""
    import torch

    audio = warble(7.3, seed=1)
    options = {"language": "de", "task": "translate", "condition_on_prev_tokens": condition}
    with LLM(model, backend="torch", **COMMON) as llm:
        transcript = transcribe(llm, audio, prompt=prompt, **options)
    if prompt:
        options["prompt_ids"] = torch.tensor(llm.tokenizer.encode(f"<|startofprev|> {prompt}"))
    assert_same_segments(transcript, reference.segments(audio, True, **options))
    assert len({segment.seek for segment in transcript.segments}) >= 4


def test_a_window_is_encoded_and_cached_once_for_all_its_questions(llm, reference):
    audio, before = warble(2, seed=5), llm.stats()
    transcript = transcribe(llm, audio, no_speech_threshold=1)
    after, scores = llm.stats(), reference.logprobs(audio, [257])[0]
    assert after.num_encoded_media - before.num_encoded_media == 1
    assert after.prefix_cache_hits - before.prefix_cache_hits == 2 * 112
    assert transcript.language == ["en", "de", "yue"][scores[258:261].argmax()]
    assert np.log(transcript.segments[0].no_speech_prob) == pytest.approx(scores[265], abs=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 23, "num_threads": 3},
        {"kv_cache_memory_bytes": 21 * 8192, "async_scheduling": True},
        {"async_scheduling": True},
        {"enable_prefix_caching": False},
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_same_bits_in_any_batch(model, llm, options):
    recordings = [warble(seconds, seed) for seed, seconds in enumerate((0.4, 5, 2, 3.3))] * 2
    params = [
        TranscriptionParams(timestamps=bool(n % 3), temperature=n % 2, seed=n) for n in range(8)
    ]
    alone = [llm.transcribe(*request)[0] for request in zip(recordings, params, strict=True)]
    with LLM(model, **COMMON | options) as other:
        together, stats = other.transcribe(recordings, params), other.stats()
    assert [t.segments for t in together] == [t.segments for t in alone]
    assert stats.num_free_blocks == stats.num_blocks
    assert stats.num_preemptions > 0 or "kv_cache_memory_bytes" not in options


@pytest.mark.slow
def test_tensor_parallel(model, reference):
    with LLM(model, tensor_parallel_size=2, **COMMON) as llm:
        transcript = transcribe(llm, warble(3.1))
    assert_same_segments(transcript, reference.segments(warble(3.1), True, task="transcribe"))


@pytest.mark.slow
def test_new_weights_reach_the_encoder_and_cross_attention(model, tmp_path):
    changed = write_whisper(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in (
        "encoder.conv2",
        "decoder.embed_positions",
        "decoder.layers.0.encoder_attn.k_proj",
    ):
        tensors[f"model.{name}.weight"] = -tensors[f"model.{name}.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(model, enable_sleep_mode=True, **COMMON) as llm, LLM(changed, **COMMON) as fresh:
        before = transcribe(llm, warble(1)).segments
        llm.sleep(level=1)
        llm.wake_up()
        assert transcribe(llm, warble(1)).segments == before
        llm.update_weights(changed)
        assert (
            transcribe(llm, warble(1)).segments == transcribe(fresh, warble(1)).segments != before
        )


@pytest.mark.slow
def test_compiled_programs(tmp_path):
    model = write_whisper(tmp_path, encoder_layers=1, decoder_layers=1)
    with (
        LLM(model, backend="torch", compilation_config={"mode": 3}, **COMMON) as compiled,
        LLM(model, backend="torch", **COMMON) as eager,
    ):
        actual, expected = (transcribe(llm, warble(1)).segments[0] for llm in (compiled, eager))
    assert actual.token_ids == expected.token_ids
    assert actual.avg_logprob == pytest.approx(expected.avg_logprob, abs=1e-4)


def test_thresholds_retry_or_skip_a_window(llm):
    audio = warble(1.5)
    (plain,) = transcribe(llm, audio, no_speech_threshold=1).segments

    def temperatures(**options):
        transcript = transcribe(llm, audio, temperature=[0, 0.5, 0.8], seed=0, **options)
        return [segment.temperature for segment in transcript.segments]

    low, silent = plain.avg_logprob - 0.01, plain.no_speech_prob / 2
    assert temperatures() == temperatures(logprob_threshold=low) == [0]
    assert temperatures(logprob_threshold=0) == temperatures(compression_ratio_threshold=0) == [0.8]
    assert temperatures(no_speech_threshold=silent) == []
    assert temperatures(no_speech_threshold=silent, logprob_threshold=0) == []
    assert temperatures(no_speech_threshold=silent, logprob_threshold=low) == [0]


def test_a_prompt_stays_text_and_keeps_its_end(llm, monkeypatch):
    prompts, add = [], llm._router.engine.add
    monkeypatch.setattr(
        llm._router.engine, "add", lambda s, c: (prompts.append(s.prompt), add(s, c))
    )
    transcribe(llm, warble(1), language="German", prompt="x" * 10_000 + "<|en|>")
    assert llm.tokenizer.decode(prompts[0][112:]) == (
        f"<|startofprev|>{'x' * 17}<|en|>{START}<|notimestamps|>"
    )
    assert 258 not in prompts[0]


def test_vllms_prompts(llm):
    data, params = {"multi_modal_data": {"audio": warble(1)}}, SamplingParams(temperature=0)
    forms = [
        {"prompt": START, **data},
        {"prompt_token_ids": [259, 262], **data},
        {"encoder_prompt": {"prompt": "", **data}, "decoder_prompt": START},
    ]
    outputs = llm.generate(forms, params)
    assert {tuple(output.prompt_token_ids) for output in outputs} == {(257, 259, 262)}
    assert len({output.outputs[0].text for output in outputs}) == 1
    assert llm.generate(data, params)[0].prompt_token_ids == [257]
    for prompt, settings, cause in [
        ({"multi_modal_data": {"audio": warble(1), "image": b""}}, params, "nothing else"),
        ({"multi_modal_data": {"audio": [warble(1)] * 2}}, params, "one recording"),
        ("Hello", params, "cannot continue a text"),
        ({"prompt": "", "multi_modal_data": {"audio": warble(3)}}, params, "use transcribe"),
        (forms[0], dataclasses.replace(params, prompt_logprobs=1), "cannot score sound"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            llm.generate(prompt, settings)


def test_an_english_model_refuses_other_languages(tmp_path):
    with LLM(write_whisper(tmp_path, multilingual=False), **COMMON) as llm:
        assert transcribe(llm, warble(1), language="en-GB").language == "en"
        with pytest.raises(InvalidRequestError, match=r"knows only en$"):
            transcribe(llm, warble(1), language="de")
        with pytest.raises(InvalidRequestError, match="cannot translate"):
            transcribe(llm, warble(1), task="translate")


@pytest.mark.parametrize(
    "option",
    [
        {"pipeline_parallel_size": 2},
        {"enable_lora": True},
        {"logprobs_mode": "raw_logits"},
        {"runner": "pooling"},
        {"speculative_config": {"method": "ngram"}},
        {"kv_cache_memory_bytes": 7 * 8192},
        {"max_model_len": 8},
    ],
)
def test_options_that_cannot_apply_are_refused_by_name(model, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        LLM(model, **COMMON | option)


def test_vllms_usual_options_apply(model):
    limits = {"image": 0, "video": 0, "audio": 1}
    with LLM(model, max_model_len=20, limit_mm_per_prompt=limits, **COMMON) as llm:
        assert llm.model_config.max_model_len == 20
        assert len(transcribe(llm, warble(1)).segments[0].token_ids) == 20 - 4


def test_time_moves_on_whatever_the_model_writes(llm):
    """So hot that any allowed token may come, and with room for just one segment in a window."""
    params = [TranscriptionParams(temperature=2, max_tokens=4, seed=seed) for seed in range(8)]
    steps = []
    for transcript in llm.transcribe([warble(5)] * 8, params):
        steps += np.diff([segment.seek for segment in transcript.segments]).tolist()
    assert 0 < min(steps) < max(steps) == 200
