"""Gemma 3 and 4 with images against Transformers, and steps over images that see both ways."""

import dataclasses
import functools
import logging
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoints.test_gguf_families import CASES as GGUF_CASES
from tests.checkpoints.test_gguf_families import GEMMA4_KEYS, GEMMA_KEYS, convert
from tests.support.adapters import write_adapter
from tests.support.connectors import transfer_config
from tests.support.gemma_vision import CASES, Gemma
from tests.support.packing import write_quantized
from tests.support.small_models import CONFIG, bpe_metadata, small_tokenizer, write_gguf
from tests.support.vision import ImageEngine, picture, scores_of
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.config.args import EngineArgs
from tokenmill.config.machine import Machine
from tokenmill.engine.startup import start_engine
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.messages.control import ResetPrefixCache
from tokenmill.models.mixers import attention
from tokenmill.models.registry import open_supported

TEXT = "What is here,{} and what here?{}\n\nSay it."
IMAGES = picture(90, 60), picture(40, 150, seed=1)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return functools.cache(lambda case: Gemma(case, tmp_path_factory.mktemp("gemma")))


def start(model, **options):
    return ImageEngine(model, **{"max_model_len": 512, "kv_cache_memory_bytes": 1 << 24} | options)


def scores(model, **options):
    with start(model, **options) as engine:
        return scores_of(*engine.run(engine.request(TEXT, *IMAGES, prompt_logprobs=0)))


def distance(model, scored, **processor_kwargs):
    inputs = model.inputs(TEXT, *IMAGES, **processor_kwargs)
    (ids,), (tokens, logprobs) = inputs["input_ids"].tolist(), zip(*scored, strict=True)
    assert list(tokens[: len(ids) - 1]) == ids[1:]
    return np.abs(logprobs - model.logprobs(inputs, tokens[len(ids) - 1 :])).max()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", [slow(case) if "," in case else case for case in CASES])
def test_it_matches_transformers(gemma, case, backend):
    assert distance(gemma(case), scores(gemma(case).path, backend=backend)) < 0.01


@pytest.mark.parametrize("case", ["gemma3", "31B", slow("unified")])
def test_causal_attention_within_an_image_would_not(gemma, case, monkeypatch):
    build = attention.Attention.build
    monkeypatch.setattr(
        attention.Attention,
        "build",
        lambda self, *rest: build(dataclasses.replace(self, sight=None), *rest),
    )
    assert distance(gemma(case), scores(gemma(case).path)) > 0.1


CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}


@pytest.mark.parametrize(
    ("case", "kwargs"), [("gemma3", CROPS), slow("E2B", {"max_soft_tokens": 140})]
)
def test_processor_kwargs_are_those_of_transformers(gemma, case, kwargs):
    scored = scores(gemma(case).path, mm_processor_kwargs=kwargs)
    assert len(scored) > 280
    assert distance(gemma(case), scored, **kwargs) < 0.01


@pytest.mark.parametrize(
    ("case", "kwargs"),
    [
        ("gemma3", CROPS),
        ("gemma3", CROPS | {"pan_and_scan_max_num_crops": 1, "resample": 3}),
        ("gemma3", CROPS | {"pan_and_scan_min_ratio_to_activate": 2.5}),
        ("31B", {}),
    ],
)
def test_any_shape_gets_the_ids_and_pixels_of_transformers(gemma, case, kwargs):
    sizes = [(1, 1), (900, 1), (2, 400), (70, 60), (72, 60), (97, 33), (120, 84), (61, 301)]
    with start(gemma(case).path, mm_processor_kwargs=kwargs) as engine:
        for image in (picture(*size) for size in sizes):
            request, inputs = (
                engine.request("a\n{}b", image),
                gemma(case).inputs("a\n{}b", image, **kwargs),
            )
            assert list(request.prompt) == inputs["input_ids"][0].tolist()
            ours, theirs = np.stack([p.media.data for p in request.media]), inputs["pixel_values"]
            if case == "gemma3":
                ours = ours.transpose(0, 3, 1, 2) / 127.5 - 1
            else:
                patches = ours.reshape(ours.shape[1] // 4, 4, -1, 4, 3).swapaxes(1, 2)
                ours = patches.reshape(-1, 48) / 255
                theirs = theirs[(inputs["image_position_ids"] >= 0).all(-1)]
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def traffic(engine):
    """Long replies run while prompts with images come and share prefixes."""
    long = {"max_tokens": 40}
    return [
        *(engine.request(f"Only text, {n} {n} {n} {n}", **long) for n in range(5)),
        engine.request(TEXT, *IMAGES, prompt_logprobs=0),
        engine.request(TEXT, *IMAGES[::-1], **long),
        engine.request(TEXT + " Twice.", *IMAGES),
        engine.request("{}{}", IMAGES[0], IMAGES[0], prompt_logprobs=0),
        *(engine.request("x" * n + "{}", IMAGES[n % 2]) for n in (1, 15, 16)),
    ]


@pytest.fixture(scope="module")
def alone(gemma):
    @functools.cache
    def run(case):
        with start(gemma(case).path, enable_prefix_caching=False) as engine:
            return [scores_of(*engine.run(request)) for request in traffic(engine)]

    return run


NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
OPTIONS = {
    "small steps": {"max_num_batched_tokens": 5},
    "many replies": {"max_num_batched_tokens": 16, "max_num_seqs": 16},
    "speculation": {"max_num_batched_tokens": 8, "speculative_config": NGRAM},
    "plans in flight": {"max_num_batched_tokens": 9, "async_scheduling": True, "num_threads": 2},
    "short prefills": {"long_prefill_token_threshold": 7},
    "stages": {"pipeline_parallel_size": 2, "max_num_batched_tokens": 8},
    "draft model": {"speculative_config": {"num_speculative_tokens": 2}},
}
_QUICK = {"gemma3": list(OPTIONS)[:5]}


@pytest.mark.parametrize(
    ("case", "name"),
    [(pytest.param if n in _QUICK.get(c, ()) else slow)(c, n) for c in CASES for n in OPTIONS],
)
def test_no_bit_depends_on_the_batch_or_the_options(gemma, alone, case, name):
    path, options = gemma(case).path, dict(OPTIONS[name])
    if name == "draft model":
        options["speculative_config"] = options["speculative_config"] | {"model": str(path)}
    with start(path, **options) as engine:
        for _ in range(2):  # The second time, from the prefix cache.
            assert list(map(scores_of, engine.run(*traffic(engine)))) == alone(case)
        stats = engine.engine.stats()
    assert "speculative_config" not in options or stats.num_accepted_tokens


@pytest.mark.parametrize("case", ["gemma3", slow("E2B"), slow("E2B, seeing both ways")])
def test_a_preempted_reply_keeps_its_bits(gemma, case):
    def run(memory):
        with start(gemma(case).path, kv_cache_memory_bytes=memory) as engine:
            requests = [engine.request(f"{n}{{}}", IMAGES[n % 2], max_tokens=250) for n in range(4)]
            return list(map(scores_of, engine.run(*requests))), engine.engine.stats()

    expected, ample = run(1 << 24)
    actual, tight = run((1 << 24) // ample.num_blocks * 60)
    assert (actual, ample.num_preemptions) == (expected, 0)
    assert tight.num_preemptions


@pytest.mark.parametrize(
    "case", ["gemma3", slow("E2B"), slow("E2B, seeing both ways"), slow("31B")]
)
def test_a_hit_that_ends_inside_an_image_changes_no_bit(gemma, case, tmp_path):
    options = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path))}
    with start(gemma(case).path, max_num_batched_tokens=5) as engine:
        whole = engine.request("Look: {}", IMAGES[0])
        (expected,), (image,) = engine.run(whole), whole.media
        # A prompt that ends with the image must compute its last token again.
        cut = dataclasses.replace(
            engine.request(""), prompt=whole.prompt[: image.end], media=whole.media
        )
        (hit,) = engine.run(cut)
        engine.engine.control(ResetPrefixCache(False))
        (fresh,) = engine.run(cut)
    assert fresh[0].num_cached_tokens == 0 < image.start < hit[0].num_cached_tokens < image.end
    assert scores_of(hit) == scores_of(fresh)
    for _ in range(2):
        with start(gemma(case).path, **options) as engine:
            (stored,) = engine.run(whole)
    assert image.start < stored[0].num_cached_tokens < image.end
    assert scores_of(stored) == scores_of(expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma3", "E2B, seeing both ways"])
def test_ranks_agree(gemma, case):
    assert distance(gemma(case), scores(gemma(case).path, tensor_parallel_size=2)) < 0.01


def text_reply(model, **options):
    """Its prompt has the tokens of an image too."""
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    with LLM(str(model), num_threads=1, max_model_len=512, **options) as llm:
        (output,) = llm.generate(
            {"prompt_token_ids": list(range(240, 304))}, params, use_tqdm=False
        )
        reply = output.outputs[0]
        return (
            llm.takes_images,
            output.num_cached_tokens,
            (reply.token_ids, reply.cumulative_logprob),
        )


@pytest.mark.parametrize("case", ["gemma3", slow("E2B, seeing both ways")])
def test_text_keeps_its_bits_and_its_stored_entries(gemma, case, tmp_path):
    store = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path))}
    *before, expected = text_reply(gemma(case).path, language_model_only=True, **store)
    assert before == [False, 0]
    assert text_reply(gemma(case).path, **store) == (True, 48, expected)
    assert text_reply(gemma(case).path) == (True, 0, expected)


def copy(model, folder, rename=lambda name: name):
    """A tensor that is renamed to nothing is left out."""
    shutil.copytree(model.path, folder, dirs_exist_ok=True)
    state = {name: t.numpy() for name, t in model.network.state_dict().items()}
    state.pop("lm_head.weight")
    save_file({rename(n): t for n, t in state.items() if rename(n)}, folder / "model.safetensors")
    return folder


def as_published(name):
    name = name.replace("model.language_model", "language_model.model").removeprefix("model.")
    return name.replace("vision_tower", "vision_tower.vision_model")


@pytest.mark.parametrize(
    ("case", "rename"),
    [
        ("gemma3", as_published),
        ("gemma3", lambda name: name.replace("vision_tower", "vision_tower.vision_model")),
        ("gemma3", lambda name: name),
        ("unified", lambda name: name),
    ],
    ids=["published", "Transformers 4.52", "a trainer's", "a trainer's Unified"],
)
def test_every_layout_has_the_same_bits(gemma, tmp_path, case, rename):
    assert scores(copy(gemma(case), tmp_path, rename)) == scores(gemma(case).path)


@pytest.mark.parametrize("case", ["gemma3", "E2B"])
def test_it_needs_no_processor_files(gemma, tmp_path, case):
    for file in copy(gemma(case), tmp_path).glob("*processor_config.json"):
        file.unlink()
    kwargs = {} if case == "gemma3" else {"max_soft_tokens": 70}
    assert scores(tmp_path, mm_processor_kwargs=kwargs) == scores(gemma(case).path)


def test_bounds_that_were_never_learned_are_infinite(gemma, tmp_path):
    file = copy(gemma("E2B"), tmp_path) / "model.safetensors"
    tensors = load_file(file)
    for name in (name for name in tensors if name.endswith(("_min", "_max"))):
        tensors[name] = np.array(tensors[name] * np.inf, np.float32)
    save_file(tensors, file)
    vision = CASES["E2B"]["vision_config"] | {"use_clipped_linears": False}
    unbounded = scores(tmp_path, hf_overrides={"vision_config": vision})
    np.testing.assert_allclose(scores(tmp_path), unbounded, atol=2e-3)
    assert np.abs(np.subtract(scores(gemma("E2B").path), unbounded))[:-6].max() > 0.1


@pytest.mark.parametrize("case", ["gemma3", slow("E2B")])
@pytest.mark.parametrize("lost", ["vision", "layers.1.mlp", "tokens"])
def test_a_fine_tune_that_lost_its_images_runs_as_text(gemma, tmp_path, caplog, case, lost):
    copy(gemma(case), tmp_path, lambda name: "" if "vision" in name and lost in name else name)
    if lost == "tokens":
        (tmp_path / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
        (tmp_path / "tokenizer_config.json").unlink()
    assert text_reply(tmp_path) == (False, *text_reply(gemma(case).path)[1:])
    cause = {"vision": "", "tokens": "its tokenizer lacks"}.get(lost, "is missing")
    assert (cause in caplog.text, "takes only text" in caplog.text) == (True, bool(cause))


def test_gemma3_starts_in_memory_that_holds_only_its_text_model(gemma, monkeypatch, caplog):
    path, spare = gemma("gemma3").path, 1 << 27
    monkeypatch.setattr(Machine, "available_memory", lambda self: spare)
    with pytest.raises(ConfigError, match=f"only {spare} bytes"):
        text_reply(path, kv_cache_memory_bytes=spare + 1)
    with pytest.raises(ConfigError, match="The vision tower needs room"):
        text_reply(path, kv_cache_memory_bytes=spare, limit_mm_per_prompt={"image": 1})
    assert "takes only text" not in caplog.text
    assert text_reply(path, kv_cache_memory_bytes=spare) == (False, *text_reply(path)[1:])
    assert re.search("takes only text.*The vision tower needs room", caplog.text)


def test_gemma3_starts_though_training_has_ruined_its_tower(gemma, tmp_path, caplog):
    tensors = load_file(file := copy(gemma("gemma3"), tmp_path) / "model.safetensors")
    ruined = {n: t * np.nan for n, t in tensors.items() if n.endswith("fc1.weight")}
    save_file({n: t.copy() for n, t in tensors.items()} | ruined, file)
    assert text_reply(tmp_path) == (False, *text_reply(gemma("gemma3").path)[1:])
    assert re.search("takes only text.*NaN", caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_quantized_gemma3_takes_images_and_an_adapter(gemma, tmp_path, method):
    """Of the tower, only the second matrix of each MLP has a shape that is quantized."""
    model = gemma("gemma3")
    packed, twin = write_quantized(copy(model, tmp_path / "whole", as_published), tmp_path, method)
    for file in model.path.glob("[tp]*.json"):
        for folder in (packed, twin):
            shutil.copy(file, folder)
    assert 0 < np.abs(np.subtract(scores(packed), scores(twin)))[:-6].mean() < 0.02
    replies = []
    for text_only in (False, True):
        with LLM(packed, num_threads=1, enable_lora=True, language_model_only=text_only) as llm:
            assert llm.takes_images != text_only
            folder = write_adapter(tmp_path / "adapter", llm.model_config.linear_modules)
            for lora in (None, LoRARequest("adapter", 1, folder)):
                params = SamplingParams(max_tokens=4, temperature=0, logprobs=0)
                replies += llm.generate("Some text", params, lora_request=lora)[0].outputs
    assert replies[0] == replies[2] != replies[1] == replies[3]


def test_the_log_gives_the_towers_size(gemma, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    text_reply(gemma("gemma3").path, language_model_only=True)
    assert "Loaded" in caplog.text
    assert "vision tower" not in caplog.text
    text_reply(gemma("gemma3").path)
    named = gemma("gemma3").network.named_parameters()
    size = sum(t.numel() for name, t in named if "language_model" not in name)
    assert re.search(f"Loaded .*, a vision tower of {size / 1e6:.2f}M parameters, ", caplog.text)


@pytest.mark.parametrize(
    ("case", "kwargs", "cause"),
    [
        ("gemma3", {"do_pan_and_scan": "yes"}, "'do_pan_and_scan' .* true or false"),
        ("gemma3", CROPS | {"pan_and_scan_max_num_crops": 0}, "a positive integer"),
        ("E2B", {"max_soft_tokens": 100}, "'max_soft_tokens' .* needs 280 or 70 or 140"),
        ("E2B", {"max_soft_tokens": 1120}, "3360 positions for a max_soft_tokens of 1120"),
    ],
)
def test_bad_processor_kwargs_are_named(gemma, case, kwargs, cause):
    with pytest.raises(CheckpointError, match=cause):
        LLM(str(gemma(case).path), mm_processor_kwargs=kwargs)


@pytest.mark.slow
def test_a_worker_that_cannot_read_the_tower_stops_the_start(gemma, tmp_path):
    options = {"distributed_executor_backend": "mp", "limit_mm_per_prompt": {"image": 1}}
    args = EngineArgs(str(copy(gemma("gemma3"), tmp_path)), **options)
    checkpoint = open_supported(args.model)
    (tmp_path / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match="a worker cannot read the tower"):
        start_engine(args, checkpoint)


_LARGE_KEYS = GEMMA4_KEYS | {"{}.attention.sliding_window_pattern": [True, False]}
_LARGE_KEYS |= {"{}.attention.head_count_kv": [2, 1]}
_GGUF_KEYS = {
    "gemma3": GEMMA_KEYS
    | {"{}.attention.sliding_window_pattern": 2, "{}.attention.sliding_window": 20}
    | {"{}.rope.freq_base": 1e6, "{}.rope.freq_base_swa": 100.0},
    "E2B": GGUF_CASES["gemma4"][3] | {"{}.feed_forward_length": [192] * 3 + [384] * 2},
    "31B": _LARGE_KEYS,
    "26B, with experts": GGUF_CASES["gemma4-moe"][3] | _LARGE_KEYS,
    "unified": _LARGE_KEYS,
}


def write_ggufs(model, case, folder, **tokens):
    """Returns the options that the tiny model needs. `tokens` are renamed."""
    state = model.network.model.language_model.state_dict()
    config = CONFIG | model.config["text_config"]
    tensors = convert({f"model.{n}": t.numpy() for n, t in state.items()}, config, model.kind)
    vocabulary = model.tokenizer.to_str()
    for old, new in tokens.items():
        vocabulary = vocabulary.replace(old, new)
    keys = _GGUF_KEYS[case] | bpe_metadata(vocabulary, "gpt-2")
    write_gguf(folder / "model.gguf", tensors, keys, config, model.kind)
    model.write_mmproj(folder / "mmproj-F32.gguf")
    if case == "gemma3":
        return {"hf_overrides": {"query_pre_attn_scalar": 48}}
    return {"mm_processor_kwargs": {"max_soft_tokens": 70}}


@pytest.mark.parametrize("case", _GGUF_KEYS)
def test_gguf_files_match_transformers(gemma, tmp_path, case):
    options = write_ggufs(gemma(case), case, tmp_path)
    assert distance(gemma(case), scores(tmp_path, **options)) < 0.01
    other = gemma("E2B" if case == "gemma3" else "gemma3").write_mmproj(tmp_path / "other")
    with pytest.raises(CheckpointError, match="it belongs to another model: it is of type"):
        LLM(str(tmp_path), mmproj=other)


def test_a_gemma3_file_without_the_usual_placeholder_has_the_same_reply(gemma, tmp_path):
    replies = []
    for tokens in ({}, {"<image_soft_token>": "<unused>", "<unk>": "<pad>"}):
        options = write_ggufs(gemma("gemma3"), "gemma3", tmp_path, **tokens)
        with start(tmp_path, **options) as engine:
            replies.append(scores_of(*engine.run(engine.request(TEXT, *IMAGES))))
            assert engine.processor.placeholder_id == (0 if tokens else 302)
    assert replies[0] == replies[1]
