"""Several programs on one backend, with named inputs and outputs along every axis.

To run it on a backend, subclass the suite and give it a fixture `subject`, a `Subject`.
"""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.test_sampling import make_draws
from tests.support.ops import (
    NUM_BLOCKS,
    error,
    make_batch,
    normal,
    projection,
    stored,
    weights,
)
from tokenmill.backends.batch import ForwardBatch, Input
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import AttentionSpec, CachePlace, CacheSpec
from tokenmill.backends.programs import TEXT, Programs
from tokenmill.config.sections import BackendConfig, StepLimits

LIMITS = StepLimits(4, 12, 6, max_model_len=640, num_groups=2, max_num_patches=30)
WORDS, TILES, STYLES, LENS = weights(40, 48), weights(9, 32), weights(5, 16), weights(32, 20)


def build(ops):
    """The draft program attends over what the text program has cached, and shares its table."""
    table = stored(WORDS)
    words, draft_words = ops.embedding(table), ops.embedding(table)
    head, attend = ops.head(projection(weights(40, 16))), attention(ops)
    styles, tiles = ops.embedding(stored(STYLES)), ops.embedding(stored(TILES))
    lens = ops.linear(projection(LENS))

    def text(batch):
        x = attend(ops.add(words(batch.token_ids), batch.arrays["shift"]), None, batch)
        logits = head(ops.gather_rows(x, batch.logit_rows), batch.logit_slots)
        return {"logits": logits, "states": x, "styles": styles(batch.arrays["style"])}

    def draft(batch):
        return {"states": attend(draft_words(batch.token_ids), None, batch)}

    def vision(batch):
        x = lens(batch.arrays["pixels"], batch.arrays["patch_slots"])
        return {"features": ops.add(x, tiles(batch.arrays["tile"]))}

    patches = Input("pixels", "patch", 20), Input("tile", "patch"), Input("patch_slots", "patch")
    programs = {
        TEXT: SimpleNamespace(
            inputs=[Input("shift", "token", 48), Input("style", "span")],
            outputs={"logits": "logit_row", "states": "token", "styles": "span"},
            forward=text,
        ),
        "draft": SimpleNamespace(inputs=[], outputs={"states": "token"}, forward=draft),
        "vision": SimpleNamespace(inputs=patches, outputs={"features": "patch"}, forward=vision),
    }
    return Programs([CacheSpec(1, 16)], programs)


def attention(ops):
    return ops.attention(AttentionSpec(1, 1, 16, scale=0.05), CachePlace(0))


def attended(qkv):
    queries, keys, values = np.split(qkv.astype(np.float64), 3, axis=1)
    shares = np.tril(np.exp(0.05 * queries @ keys.T))
    return shares / shares.sum(axis=1, keepdims=True) @ values


def extended(batch, **arrays):
    return ForwardBatch(**batch.arrays, **arrays)


class ProgramSuite:
    BOUND = 3e-3
    """A few roundings to 16 bits."""

    @pytest.fixture
    def loaded(self, subject):
        options = {"dtype": "auto", "quantization": None, "num_threads": 1, **subject.options}
        backend = subject.load(BackendConfig(**options), build, Alone())
        return backend, backend.start(LIMITS, NUM_BLOCKS)

    def test_outputs_come_back_by_name_beside_the_sampled_one(self, loaded):
        _, runner = loaded
        ids, shift, style = [3, 1, 4, 1, 5], normal(5, 48), np.array([4, 2], np.int32)
        batch = make_batch((0, 0, 3), (1, 0, 2), token_ids=ids, logit_rows=[2, 4])
        batch = extended(batch, shift=shift, style=style)
        plain = runner.launch(TEXT, batch)()
        assert plain.sampled is None
        qkv = WORDS[ids] + shift
        expected = np.concatenate([attended(qkv[:3]), attended(qkv[3:])])
        assert error(plain.tensors["states"], expected) < self.BOUND
        assert error(plain.tensors["styles"], STYLES[style]) < self.BOUND

        greedy = runner.launch(TEXT, batch, make_draws(2, temperature=0))()
        assert list(greedy.tensors) == ["states", "styles"]
        assert greedy.sampled.token_ids.tolist() == plain.tensors["logits"].argmax(1).tolist()
        np.testing.assert_array_equal(greedy.tensors["states"], plain.tensors["states"])

    def test_programs_share_the_cache_and_the_weights(self, loaded):
        backend, runner = loaded
        prompt = make_batch((0, 0, 4), token_ids=[7, 8, 9, 10], logit_rows=[3])
        zeros = {"shift": np.zeros((4, 48), np.float32), "style": np.zeros(1, np.int32)}
        runner.launch(TEXT, extended(prompt, **zeros))()
        drafted = runner.launch("draft", make_batch((0, 4, 5), token_ids=[11]))()
        assert error(drafted.tensors["states"], attended(WORDS[7:12])[4:]) < self.BOUND
        assert [weight.sources[0].shape for weight in backend.weights].count(WORDS.shape) == 1

    @pytest.mark.parametrize("count", [1, 30])
    def test_patches_are_counted_apart_from_tokens(self, loaded, count):
        pixels, tile = normal(count, 20), np.arange(count, dtype=np.int32) % 9
        batch = extended(make_batch(), pixels=pixels, tile=tile, patch_slots=tile * 0 - 1)
        features = loaded[1].launch("vision", batch)().tensors["features"]
        assert error(features, pixels @ LENS.T.astype(np.float32) + TILES[tile]) < self.BOUND

    def test_a_missing_or_misshapen_input_is_named(self, loaded):
        batch = extended(make_batch((0, 0, 2)), shift=normal(2, 48))
        with pytest.raises(ValueError, match="lacks style"):
            loaded[1].launch(TEXT, batch)
        with pytest.raises(ValueError, match=r"style must have the shape \(1,\)"):
            loaded[1].launch(TEXT, extended(batch, style=np.zeros(2, np.int32)))


def with_options(subject, **options):
    return dataclasses.replace(subject, options={**subject.options, **options})
