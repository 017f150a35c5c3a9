"""Qwen's families with images, against Transformers."""

import copy
import dataclasses
import functools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from tests.models.test_families import plain
from tests.support.adapters import write_adapter
from tests.support.families import open_llm
from tests.support.images import part, user
from tests.support.packing import write_quantized
from tests.support.qwen_vl import (
    CONFIGS,
    END,
    IMAGES,
    PAD,
    START,
    TEXT,
    distance,
    network_of,
    preprocessor,
    published_tensors,
    reference_inputs,
    tokenizer_json,
    write_qwen,
)
from tests.support.small_models import small_tokenizer, write_json
from tests.support.vision import ImageEngine, picture, reference_logprobs, scores_of
from tokenmill import LoRARequest, SamplingParams
from tokenmill.backends.batch import MROPE_POSITIONS
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.checkpoint import CheckpointOptions, MediaOptions
from tokenmill.config.sections import Shard
from tokenmill.errors import CheckpointError, ConfigError, InvalidRequestError
from tokenmill.messages.request import Sampling
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.speculation.costs import StepCosts
from tokenmill.worker.media import LoadedTower

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PROMPTS = [(TEXT, *IMAGES), (TEXT, *IMAGES[::-1]), ("Only text",), ("{}{}", IMAGES[1], IMAGES[1])]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda case: write_qwen(tmp_path_factory.mktemp("qwen"), case))


@pytest.fixture(scope="module")
def alone(published):
    """The replies to `PROMPTS`, each computed on its own and in one chunk."""

    @functools.cache
    def replies(case):
        with ImageEngine(published(case), enable_prefix_caching=False) as engine:
            return [scores_of(*engine.run(engine.request(*prompt))) for prompt in PROMPTS]

    return replies


def together(engine):
    return list(map(scores_of, engine.run(*(engine.request(*prompt) for prompt in PROMPTS))))


def processor_of(model, **kwargs):
    options = CheckpointOptions(media=MediaOptions(processor_kwargs=kwargs))
    return describe_model(open_supported(model, options=options)).tower.images


@pytest.mark.parametrize(("backend", "limit"), [("cpu", 0.01), ("torch", 1e-4)])
@pytest.mark.parametrize("case", CONFIGS)
def test_it_matches_transformers(published, case, backend, limit):
    with ImageEngine(published(case), backend=backend) as engine:
        assert distance(case, engine) < limit
        assert engine.engine.stats().num_encoded_media == 2


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen2.5-vl", {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}),
        ("qwen2.5-vl", {"vision_config": {"window_size": 24}}),
        ("qwen2.5-vl", {"vision_config": {"fullatt_block_indexes": [1, 2]}}),
        ("qwen3-vl", {"text_config": {"rope_scaling": {"mrope_section": [8, 4, 4]}}}),
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [0, 1]}}),
        ("qwen3-vl-moe", {"vision_config": {"deepstack_visual_indexes": [0, 1]}}),
        ("qwen3.5", {"text_config": {"rope_parameters": {"mrope_section": [3, 1, 0]}}}),
    ],
)
def test_the_comparison_sees_one_wrong_pair_window_or_tap(tmp_path, case, changes):
    with ImageEngine(write_qwen(tmp_path, case, **changes)) as engine:
        assert distance(case, engine) > 0.03


@pytest.mark.parametrize("case", CONFIGS)
def test_what_save_pretrained_writes_has_the_same_bits(alone, tmp_path, case):
    for name, options in (("old names", {}), ("new names", {"save_original_format": False})):
        folder = tmp_path / name
        copy.deepcopy(network_of(case)).bfloat16().save_pretrained(folder, **options)
        (folder / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8")
        processor = Qwen2VLImageProcessorPil(**preprocessor(case)).to_dict()
        write_json(folder / "processor_config.json", {"image_processor": processor})
        with ImageEngine(folder) as engine:
            assert scores_of(*engine.run(engine.request(*PROMPTS[0]))) == alone(case)[0]


@pytest.mark.parametrize("case", [slow(case) if "moe" in case else case for case in CONFIGS])
def test_an_empty_config_has_the_defaults_of_transformers(tmp_path, case):
    def described():
        options = CheckpointOptions(skips_tokenizer=True)
        return plain(describe_model(open_supported(str(tmp_path), None, "dummy", options)))

    model_type = CONFIGS[case]["model_type"]
    write_json(
        tmp_path / "config.json", {"model_type": model_type, "text_config": {}, "vision_config": {}}
    )
    ours = described()
    assert ours["tower"]
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert ours == described()


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {"max_num_batched_tokens": 11}) for case in CONFIGS),
        ("qwen2.5-vl", {"async_scheduling": True, "num_threads": 2}),
        ("qwen3.5", {"async_scheduling": True, "max_num_batched_tokens": 30}),
        ("qwen3-vl", {"pipeline_parallel_size": 2}),
        slow("qwen3-vl-moe", {"pipeline_parallel_size": 3, "max_num_batched_tokens": 11}),
        slow("qwen3.5", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_no_bit_depends_on_the_batch_the_chunks_or_a_hit(published, alone, case, options):
    assert alone(case)[0] != alone(case)[1]
    with ImageEngine(published(case), **options) as engine:
        assert together(engine) == alone(case)
        (outputs,) = engine.run(request := engine.request(*PROMPTS[0]))
        assert outputs[0].num_cached_tokens > request.media[1].start
        assert scores_of(outputs) == alone(case)[0]


@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3.5"])
def test_a_hit_may_end_within_an_image_and_is_never_of_another(published, case):
    """A hybrid's hit ends at a snapshot. One lies in the image, far from the prompt's end."""
    prompts = [("Hello {}" + word * 40, IMAGES[0]) for word in "ab"]
    prompts.append((prompts[0][0], picture(58, 41, seed=5)))
    with ImageEngine(published(case), enable_prefix_caching=False) as engine:
        expected = [scores_of(*engine.run(engine.request(*prompt))) for prompt in prompts]
    with ImageEngine(published(case)) as engine:
        outputs = [engine.run(engine.request(*prompt))[0] for prompt in prompts]
        (placed,) = engine.request(*prompts[0]).media
        assert engine.engine.stats().num_encoded_media == 2
    assert list(map(scores_of, outputs)) == expected
    assert placed.start < 32 <= outputs[1][0].num_cached_tokens
    assert outputs[1][0].num_cached_tokens < placed.end or case != "qwen3.5"
    assert outputs[2][0].num_cached_tokens <= placed.start


@pytest.mark.parametrize("case", ["qwen2.5-vl", "qwen3-vl"])
def test_preemption_and_drafts_change_no_bit(published, monkeypatch, case):
    monkeypatch.setattr(StepCosts, "__call__", lambda self, num_tokens: 1.0)

    def run(**options):
        with ImageEngine(published(case), max_model_len=160, **options) as engine:
            sampling = Sampling(temperature=0, logit_bias=((7, 50.0),))  # This makes drafts hold.
            requests = [engine.request(*p, max_tokens=50, sampling=sampling) for p in PROMPTS[:2]]
            return list(map(scores_of, engine.run(*requests))), engine.engine.stats()

    expected, _ = run()
    layers = 2 if case == "qwen2.5-vl" else 3
    cramped, stats = run(kv_cache_memory_bytes=17 * layers * 16 * 2 * 64 * 2)
    assert stats.num_preemptions
    drafted, stats = run(speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    assert stats.num_accepted_tokens
    assert cramped == drafted == expected


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5"])
def test_the_weight_cache_covers_each_kind_of_tower(published, tmp_path, case):
    options, replies = {"quantization": "int8", "weight_cache": str(tmp_path)}, []
    for _ in range(2):
        with ImageEngine(published(case), **options) as engine:
            replies.append(together(engine))
    assert replies[0] == replies[1]


@pytest.mark.slow
def test_a_compiled_model_takes_images(published):
    options = {"backend": "torch", "compilation_config": {"mode": 3, "backend": "eager"}}
    with ImageEngine(published("qwen3-vl"), **options) as engine:
        assert distance("qwen3-vl", engine) < 1e-4


@pytest.mark.slow
def test_ranks_each_add_the_deepstack_features_once(published):
    with ImageEngine(published("qwen3-vl"), tensor_parallel_size=2) as engine:
        assert distance("qwen3-vl", engine) < 0.01


@pytest.mark.parametrize("case", ["qwen2.5-vl", "qwen3-vl", "qwen3.5"])
def test_without_a_tower_text_has_the_same_bits_and_no_mrope(published, alone, tmp_path, case):
    tensors = {name: t for name, t in published_tensors(case).items() if "visual" not in name}
    stripped = write_qwen(tmp_path, case, tensors)
    for model, options in ((published(case), {"language_model_only": True}), (stripped, {})):
        with ImageEngine(model, **options) as engine:
            assert scores_of(*engine.run(engine.request("Only text"))) == alone(case)[2]
    assert set(MROPE_POSITIONS) <= set(describe_model(open_checkpoint(published(case))).inputs)
    assert not set(MROPE_POSITIONS) & set(describe_model(open_checkpoint(stripped)).inputs)


def test_it_embeds_text_without_its_tower(published):
    with open_llm(published("qwen3-vl"), runner="pooling") as llm:
        (output,) = llm.embed({"prompt_token_ids": [5, 6, 7]}, use_tqdm=False)
    with torch.inference_mode():
        state = network_of("qwen3-vl").model(torch.tensor([[5, 6, 7]])).last_hidden_state[0, -1]
    np.testing.assert_allclose(output.outputs.embedding, state / state.norm(), atol=1e-3)


@pytest.mark.parametrize("case", ["qwen2.5-vl", "qwen3-vl"])
def test_a_chat_takes_images_and_an_adapter_for_the_text(published, tmp_path, caplog, case):
    """The adapter has the names of Transformers' modules, and covers the tower too."""
    network, inputs = copy.deepcopy(network_of(case)), reference_inputs(case, "{}Hi", IMAGES[0])
    adapted = {n: m for n, m in network.named_modules() if n.endswith(("v_proj", "attn.qkv"))}
    path = write_adapter(tmp_path, {name: m.weight.shape for name, m in adapted.items()}, gain=1)
    factors = load_file(tmp_path / "adapter_model.safetensors")
    for name in (name for name in adapted if "visual" not in name):
        up, down = (factors[f"base_model.model.{name}.lora_{side}.weight"] for side in "BA")
        adapted[name].weight.data += 2 * up @ down
    template = (
        "{% for p in messages[0].content %}{{ p.text or '" + START + PAD + END + "' }}{% endfor %}"
    )
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    with open_llm(published(case), enable_lora=True, chat_template=template) as llm:
        lora = LoRARequest("tuned", 1, path)
        (output,) = llm.chat(
            [user(part(IMAGES[0]), "Hi")], params, use_tqdm=False, lora_request=lora
        )
    assert list(output.prompt_token_ids) == inputs["input_ids"][0].tolist()
    reply = output.outputs[0]
    ours = [row[token].logprob for token, row in zip(reply.token_ids, reply.logprobs, strict=True)]
    tuned, base = (
        abs(ours - reference_logprobs(each, inputs, reply.token_ids)[-len(ours) :]).max()
        for each in (network, network_of(case))
    )
    assert tuned < 0.01 < base
    assert "weights for the vision tower" in caplog.text


@pytest.mark.parametrize(
    "module",
    [
        "model.vision_model.encoder.layers.0.self_attn.v_proj",
        "model.connector.modality_projection.proj",
        "model.embed_vision.embedding_projection",
    ],
)
def test_an_adapter_may_cover_the_towers_of_other_families(published, tmp_path, caplog, module):
    with open_llm(published("qwen3-vl"), enable_lora=True) as llm:
        path = write_adapter(tmp_path, {**llm.model_config.linear_modules, module: (8, 8)})
        llm.generate("Hi", SamplingParams(max_tokens=1), lora_request=LoRARequest("a", 1, path))
    assert "weights for the vision tower" in caplog.text


SIZES = [(1, 1), (200, 1), (3, 600), (12, 20), (36, 28), (97, 33), (301, 200)]


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"max_pixels": 2000},
        {"min_pixels": 5000, "max_pixels": 9000},
        {"size": {"shortest_edge": 70, "longest_edge": 100}},
        {"size": {"shortest_edge": 70, "longest_edge": 100}, "max_pixels": 900},
    ],
    ids=str,
)
@pytest.mark.parametrize("case", ["qwen2.5-vl", "qwen3-vl"])
def test_any_shape_gets_the_pixels_of_transformers(published, case, kwargs):
    ours, theirs = processor_of(published(case), **kwargs), preprocessor(case)
    size = theirs.get("size") or {"shortest_edge": 256, "longest_edge": theirs["max_pixels"]}
    for image in (picture(*each) for each in SIZES):
        expected = reference_inputs(case, "{}", image, **{"size": size} | kwargs)
        (media,) = ours.process(image, b"").pieces
        assert [1, *(2 * side for side in media.grid)] == expected["image_grid_thw"][0].tolist()
        assert media.num_tokens <= ours.max_tokens
        frame = expected["pixel_values"].reshape(media.num_patches, 3, 2, -1)[:, :, 0].flatten(1)
        np.testing.assert_allclose(ours.pixels.patches(media.data, 4, 2), frame, atol=1e-6)


def test_no_image_has_more_tokens_than_the_tower_has_room_for(published):
    rng, processor = np.random.default_rng(0), processor_of(published("qwen3-vl"))
    for least, most in rng.integers(1, 50_000, (200, 2)).tolist():
        bounded = dataclasses.replace(processor, min_pixels=least, max_pixels=most)
        for side, ratio in zip(
            rng.integers(1, 40, 20), [200, *rng.integers(1, 201, 19)], strict=True
        ):
            assert 0 < np.prod(bounded.grid(int(side), int(side * ratio))) <= bounded.max_tokens


@pytest.mark.parametrize("size", [(201, 1), (2, 401)])
def test_an_extreme_aspect_ratio_is_refused(published, size):
    with pytest.raises(InvalidRequestError, match=f"{size[0]} by {size[1]} pixels is too narrow"):
        processor_of(published("qwen3-vl")).process(picture(*size), b"")


def test_the_towers_buffers_hold_no_more_than_a_prompt(published, monkeypatch):
    seen, limits = [], LoadedTower.limits
    monkeypatch.setattr(LoadedTower, "limits", lambda *a: seen.append(limits(*a)) or seen[-1])
    with ImageEngine(published("qwen2.5-vl"), max_model_len=40) as engine:
        assert distance("qwen2.5-vl", engine, "{}", IMAGES[:1], max_tokens=2) < 0.01
    assert {each.max_num_batched_tokens for each in seen} == {4 * 40}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"mm_processor_kwargs": {"edge": 2}}, ConfigError, "'edge', but .* takes only min_pixels"),
        ({"mm_processor_kwargs": {"max_pixels": 0}}, CheckpointError, "'max_pixels' .* positive"),
        ({"mm_processor_kwargs": {"size": {"height": 9}}}, CheckpointError, "'shortest_edge'"),
    ],
)
def test_bad_settings_are_named(published, options, error, cause):
    with pytest.raises(error, match=cause):
        open_llm(published("qwen2.5-vl"), **options)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("qwen2.5-vl", {"rope_scaling": {"mrope_section": [4, 4, 4]}}, "sum to 16"),
        ("qwen2.5-vl", {"rope_scaling": {"mrope_interleaved": True}}, "'mrope_interleaved'"),
        ("qwen2.5-vl", {"vision_config": {"window_size": 4}}, "'window_size' .* at least 8"),
        ("qwen2.5-vl", {"vision_config": {"patch_size": 2}}, "'patch_size' in the image processor"),
        ("qwen3-vl", {"vision_config": {"deepstack_visual_indexes": [1, 3]}}, "indices below 3"),
        ("qwen3-vl", {"vision_config": {"num_position_embeddings": 143}}, "a square number"),
    ],
)
def test_a_bad_config_is_named(tmp_path, caplog, case, changes, cause):
    model = write_qwen(tmp_path, case, **changes)
    with pytest.raises(CheckpointError, match=cause):
        open_llm(model, mm_processor_kwargs={"resample": 3})
    assert describe_model(open_checkpoint(model)).tower is None
    assert re.search(f"takes only text.*{cause}", caplog.text)


@pytest.mark.parametrize("lost", ["blocks.1.mlp", "markers"])
def test_a_fine_tune_that_lost_its_images_runs_as_text(published, tmp_path, caplog, lost):
    def reply(model):
        with open_llm(str(model)) as llm:
            params = SamplingParams(max_tokens=4, temperature=0, logprobs=0)
            (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params, use_tqdm=False)
            return llm.takes_images, output.outputs

    shutil.copytree(published("qwen3.5"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(published("qwen3.5"), "model.safetensors"))
    save_file({n: t for n, t in tensors.items() if lost not in n}, tmp_path / "model.safetensors")
    if lost == "markers":
        (tmp_path / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    assert reply(tmp_path) == (False, reply(published("qwen3.5"))[1])
    cause = "its tokenizer lacks" if lost == "markers" else "is missing"
    assert re.search(f"takes only text.*{cause}", caplog.text)


@pytest.mark.parametrize(
    ("case", "method"),
    [
        ("qwen2.5-vl", "awq"),
        ("qwen3-vl-moe", "fp8"),
        slow("qwen3-vl", "fp8"),
        slow("qwen3.5", "awq"),
    ],
)
def test_a_quantized_text_model_takes_its_unquantized_tower(tmp_path, case, method):
    floats = {name: tensor.float() for name, tensor in published_tensors(case).items()}
    model = write_qwen(tmp_path / "floats", case, floats)
    packed, twin = write_quantized(model, tmp_path, method)
    for name in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copyfile(Path(model, name), Path(packed, name))
    if case == "qwen3-vl-moe":  # Transformers cannot tell that a square stack is transposed.
        network = copy.deepcopy(network_of(case))
        stored = open_checkpoint(twin).tensors
        for name, weight in network.named_parameters():
            values = torch.tensor(stored[name].read_float32())
            weight.data = values.transpose(1, 2).contiguous() if ".experts." in name else values
    else:
        network = AutoModelForImageTextToText.from_pretrained(twin, dtype=torch.float32)
    with ImageEngine(packed, backend="torch") as engine:
        assert distance(case, engine, network=network) < 0.01
    with ImageEngine(packed) as engine:  # The native kernels round activations to 8 bits.
        assert distance(case, engine, network=network) < 0.3
    tensors = describe_model(open_checkpoint(packed)).tensors(Shard())
    mlps = [tensor for tensor in tensors if ".mlp." in tensor.name and "_proj" in tensor.name]
    assert mlps
    assert all(tensor.coded or not isinstance(tensor.format, str) for tensor in mlps)
