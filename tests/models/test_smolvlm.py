"""SmolVLM against Transformers, and the engine's path for images."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.vision import (
    SMOLVLM,
    ImageEngine,
    picture,
    reference_logprobs,
    scores_of,
    write_smolvlm,
)
from tokenmill import LLM
from tokenmill.errors import CheckpointError, ConfigError, InvalidRequestError
from tokenmill.messages.control import ResetPrefixCache
from tokenmill.models import transformer
from tokenmill.models.families.smolvlm import SmolVlm

TEXT = "<|im_start|>User:{}What is here, and what here?{}<end_of_utterance>\nAssistant:"
IMAGES = picture(90, 60), picture(40, 150, seed=1)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def shared(tiny):
    with ImageEngine(tiny) as engine:
        yield engine


@pytest.fixture
def engine(shared):
    shared.engine.control(ResetPrefixCache(False))
    return shared


def distance(model, engine, text, *images, **processor_kwargs):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    prompt = text.format(*["<image>"] * len(images))
    processor = AutoProcessor.from_pretrained(model)
    inputs = processor(text=prompt, images=list(images), return_tensors="pt", **processor_kwargs)
    request = engine.request(text, *images, prompt_logprobs=0)
    assert list(request.prompt) == inputs["input_ids"][0].tolist()
    tokens, logprobs = zip(*scores_of(*engine.run(request)), strict=True)
    reference = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    expected = reference_logprobs(reference, inputs, tokens[len(request.prompt) - 1 :])
    is_text = np.array(tokens) != engine.processor.placeholder_id
    return np.abs(logprobs - expected)[is_text].max()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_it_matches_transformers(tiny, backend):
    with ImageEngine(tiny, backend=backend) as engine:
        assert distance(tiny, engine, TEXT, *IMAGES) < 0.01
        assert engine.engine.stats().num_encoded_media == (6 + 1) + (3 + 1)


@pytest.mark.parametrize("kwargs", [{"do_image_splitting": False}, {"size": {"longest_edge": 48}}])
def test_processor_kwargs_are_those_of_transformers(tiny, kwargs):
    with ImageEngine(tiny, mm_processor_kwargs=kwargs) as engine:
        assert distance(tiny, engine, TEXT, *IMAGES, **kwargs) < 0.01
        assert engine.engine.stats().num_encoded_media == 2


@pytest.mark.parametrize("size", [(1, 1), (500, 1), (2, 400), (144, 144), (97, 33), (301, 200)])
def test_any_shape_gets_the_tiles_of_transformers(tiny, engine, size):
    from transformers import AutoProcessor

    image = picture(*size)
    inputs = AutoProcessor.from_pretrained(tiny)(text="<image>", images=[image])
    request = engine.request("{}", image)
    assert list(request.prompt) == list(inputs["input_ids"][0])
    ours = np.stack([placed.media.data for placed in request.media]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(ours / 127.5 - 1, inputs["pixel_values"][0], atol=1e-6)


@pytest.mark.slow
def test_the_trained_model_matches_transformers():
    with ImageEngine(SMOLVLM, num_threads=2) as engine:
        text = "<|im_start|>User:{}Describe the image.<end_of_utterance>\nAssistant:"
        assert distance(SMOLVLM, engine, text, picture(640, 150)) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 5},
        {"async_scheduling": True, "num_threads": 2},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"pipeline_parallel_size": 2},
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda options: next(iter(options)),
)
def test_no_bit_depends_on_the_batch_or_the_options(tiny, engine, options):
    prompts = [(TEXT, *IMAGES), (TEXT, *IMAGES[::-1]), ("Only text",), ("{}", IMAGES[0])]
    alone = [scores_of(*engine.run(engine.request(*prompt))) for prompt in prompts]
    assert alone[0] != alone[1]
    with ImageEngine(tiny, **options) as other:
        together = other.run(*(other.request(*prompt) for prompt in prompts))
    assert list(map(scores_of, together)) == alone


@pytest.mark.slow
def test_ranks_agree(tiny):
    with ImageEngine(tiny, tensor_parallel_size=2) as engine:
        assert distance(tiny, engine, TEXT, *IMAGES) < 0.01


def test_an_image_is_encoded_once_and_shares_no_hit_with_another(engine):
    def ask(text, image):
        before = engine.engine.stats().num_encoded_media
        request = engine.request(text, image)
        hit = engine.run(request)[0][0].num_cached_tokens
        return request, hit, engine.engine.stats().num_encoded_media - before

    question = "A long enough start of a prompt, of over one block, and then an image: {} What is"
    first, hit, encoded = ask(f"{question} in this picture, at length?", picture(seed=2))
    assert (hit, encoded) == (0, 7)
    _, hit, encoded = ask(f"{question} not?", picture(seed=2))
    assert hit >= first.media[-1].end // 16 * 16
    assert encoded == 0
    assert ask("Elsewhere: {}", picture(seed=2))[1:] == (0, 0)
    twin, hit, encoded = ask(f"{question} in this picture, at length?", picture(seed=3))
    assert twin.prompt == first.prompt
    assert (hit, encoded) == (first.media[0].start, 7)


def test_an_image_that_was_evicted_is_encoded_again(tiny, engine, monkeypatch):
    expected = scores_of(*engine.run(engine.request(TEXT, *IMAGES)))
    monkeypatch.setattr(transformer, "_ENCODER_CACHE_BYTES", 1)
    with ImageEngine(tiny, enable_prefix_caching=False, max_num_batched_tokens=4) as small:
        for count in (1, 2):
            assert scores_of(*small.run(small.request(TEXT, *IMAGES))) == expected
            assert small.engine.stats().num_encoded_media == 11 * count


def test_the_tower_has_an_entry_of_its_own_in_the_weight_cache(tiny, engine, tmp_path):
    expected = scores_of(*engine.run(engine.request(TEXT, *IMAGES)))
    for _ in range(2):
        with ImageEngine(tiny, weight_cache=str(tmp_path)) as cached:
            assert scores_of(*cached.run(cached.request(TEXT, *IMAGES))) == expected
    assert sum(file.stat().st_size > 10_000 for file in tmp_path.rglob("*")) == 2


def test_without_its_tower_the_text_has_the_same_bits(tiny, engine, tmp_path):
    expected = scores_of(*engine.run(engine.request("Only text")))
    stripped = Path(write_smolvlm(tmp_path)) / "model.safetensors"
    save_file({n: t for n, t in load_file(stripped).items() if "vision" not in n}, stripped)
    for model, options in ((tiny, {"language_model_only": True}), (tmp_path, {})):
        with ImageEngine(model, **options) as text_only:
            assert scores_of(*text_only.run(text_only.request("Only text"))) == expected
            with pytest.raises(InvalidRequestError, match="takes only text"):
                text_only.run(engine.request("{}", picture()))


@pytest.mark.parametrize(
    ("kwargs", "error", "cause"),
    [
        ({"do_resize": False}, ConfigError, "has 'do_resize', but .* takes only size"),
        ({"size": 5}, CheckpointError, "'size' in the image processor's settings is 5"),
        ({"image_std": [1, 0, 1]}, CheckpointError, "'image_std' .* a positive number"),
        ({"resample": 9}, CheckpointError, "a filter of Pillow's"),
    ],
)
def test_bad_processor_kwargs_are_named(tiny, kwargs, error, cause):
    with pytest.raises(error, match=cause):
        LLM(tiny, mm_processor_kwargs=kwargs)


def test_what_save_pretrained_writes_loads(tiny, engine, tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    for kind in (AutoModelForImageTextToText, AutoProcessor):
        kind.from_pretrained(tiny).save_pretrained(tmp_path)
    assert "image_processor" in json.loads((tmp_path / "processor_config.json").read_text())
    with ImageEngine(tmp_path) as saved:
        ours, theirs = (scores_of(*e.run(e.request(TEXT, *IMAGES))) for e in (engine, saved))
    assert ours == theirs


def test_a_start_describes_the_tower_once(tmp_path, monkeypatch):
    towers, describe = [], SmolVlm.tower
    monkeypatch.setattr(SmolVlm, "tower", lambda self: towers.append(self) or describe(self))
    with LLM(write_smolvlm(tmp_path, bytes_only=True), num_threads=1) as llm:
        assert llm.takes_images
    assert len(towers) == 1
