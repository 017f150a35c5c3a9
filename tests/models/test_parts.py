"""Blocks and parts of any kind: their caches, and what they need of a backend."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModel

from tests.support.families import CONFIGS, PROMPT, open_llm, our_logprobs, random_network, save
from tests.support.small_models import write_json
from tokenmill import SamplingParams
from tokenmill.backends.cpu.recorder import Recorder
from tokenmill.backends.cpu.recorder.mixers import MixerOps
from tokenmill.backends.ops import CacheSpec, Ops
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models import (
    Attention,
    Block,
    Input,
    Llama,
    PagedCache,
    Stream,
    feed_forward,
    registry,
)
from tokenmill.models.caches import CacheLayout
from tokenmill.models.registry import describe_model, open_supported

HEADS = CacheSpec(8, 64)


def lay_out(needs, ranks=None):
    layout = CacheLayout.of(needs, 128_000, is_scratch=False)
    return layout, *layout.for_shard(ranks or needs, range(len(needs)))


def test_rows_share_the_pool_with_keys_and_values_by_their_bytes():
    """LFM2-1.2B: a convolution's row is twice as wide as a token's keys and values."""
    attends = [index in (2, 5, 8, 10, 12, 14) for index in range(16)]
    needs = [PagedCache(HEADS) if each else PagedCache(2048, window=3) for each in attends]
    layout, caches, places = lay_out(needs)
    assert (layout.windows, caches) == ((None, 3, 3, 3, 3), [HEADS] * 6)
    assert [len(own) for own in places] == [1 if each else 2 for each in attends]
    assert len({place for own in places for place in own}) == 26
    for need, own in zip(needs, places, strict=True):
        assert {layout.windows[place.group] for place in own} == {need.window}


def test_mixers_need_no_attention_and_no_cache():
    layout, caches, places = lay_out([PagedCache(99, window=4), None, PagedCache(20, window=4)])
    assert (layout.windows, caches) == ((4,), [CacheSpec(1, 50)] * 2)
    assert [len(own) for own in places] == [1, 0, 1]
    assert lay_out([None])[1:] == ([], [[]])


def test_a_prefix_hit_restores_the_convolutions(family):
    params = SamplingParams(max_tokens=5, seed=0, logprobs=2)
    with open_llm(family("lfm2")[1]) as llm:
        llm.generate([PROMPT], params, use_tqdm=False)
        for length in (16, 17, 18, 41, 64):
            prompt = [*PROMPT[:length], 7, 8]
            (hit,) = llm.generate([prompt], params, use_tqdm=False)
            llm.reset_prefix_cache()
            (miss,) = llm.generate([prompt], params, use_tqdm=False)
            assert (hit.num_cached_tokens, miss.num_cached_tokens) == (length, 0)
            assert hit.outputs[0].logprobs == miss.outputs[0].logprobs
            llm.generate([PROMPT], params, use_tqdm=False)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_convolutions_overwrite_one_cache_when_no_step_reads_it_again(tmp_path, backend):
    network = random_network(CONFIGS["lfm2-biases"], AutoModel)
    save(network, tmp_path)
    kinds = {"": "Transformer", "pool": "Pooling"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    write_json(tmp_path / "modules.json", modules)
    (tmp_path / "pool").mkdir()
    write_json(tmp_path / "pool/config.json", {"pooling_mode": "mean"})
    with open_llm(str(tmp_path), backend=backend, max_model_len=128) as llm:
        assert llm.config.scheduler.rules.whole_prompts
        (output,) = llm.embed([PROMPT], use_tqdm=False)
    with torch.inference_mode():
        expected = network(torch.tensor([PROMPT])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(output.outputs.embedding, expected, atol=2e-3)


@dataclasses.dataclass(frozen=True)
class Half(Block):
    """A norm and one part, as in Nemotron-H."""

    norm: object
    mixer: object = None
    mlp: object = None

    def build(self, builder):
        norm, total = builder.input_norm(self.norm), builder.sum_ranks()
        mixer = self.mixer and builder.mixer(self.mixer)
        mlp = self.mlp and self.mlp.build(builder.ops)

        def layer(stream, step):
            x, residual = norm(stream)
            if mlp:
                return Stream(residual, total(mlp(x, builder.lora_slots(step))))
            x, residual = mixer(x, step, residual)
            return Stream(residual, total(x))

        return layer


class InHalves(Llama):
    def stack(self):
        stack, halves = super().stack(), []
        for block in stack.blocks:
            halves.append(Half(block.attention_norm, mixer=block.as_block().mixer))
            halves.append(Half(block.mlp_norm, mlp=feed_forward(block.mlp)))
        return dataclasses.replace(stack, blocks=halves)


class WithDepth(Attention):
    inputs = (Input("depth", "token"),)


def test_a_family_may_bring_blocks_of_one_part(family, monkeypatch):
    model = family("llama")[1]
    expected = our_logprobs(model)
    monkeypatch.setattr(registry, "load_family", lambda name: InHalves)
    assert len(describe_model(open_supported(model)).stack.blocks) == 4
    assert our_logprobs(model).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        (lambda mixer: [mixer], TypeError, "Half.mixer holds several parts"),
        (
            lambda mixer: SimpleNamespace(build=mixer.build, cache=None, shard=None),
            TypeError,
            "not a Mixer: it lacks inputs, num_active_weights, indivisible$",
        ),
        (
            lambda mixer: WithDepth(mixer.qkv, mixer.spec, mixer.output),
            ConfigError,
            "no request supplies: depth",
        ),
    ],
)
def test_a_faulty_part_is_named_at_start_up(family, monkeypatch, change, error, complaint):
    class Faulty(InHalves):
        def stack(self):
            stack = super().stack()
            last = dataclasses.replace(stack.blocks[0], mixer=change(stack.blocks[0].mixer))
            return dataclasses.replace(stack, blocks=[*stack.blocks, last])

    monkeypatch.setattr(registry, "load_family", lambda name: Faulty)
    with pytest.raises(error, match=complaint):
        open_llm(family("llama")[1])


@pytest.mark.parametrize("inherits", [False, True])
def test_a_backend_without_an_op_names_it(family, monkeypatch, inherits):
    monkeypatch.delattr(MixerOps, "short_conv")
    if inherits:
        monkeypatch.setattr(Recorder, "short_conv", Ops.short_conv, raising=False)
    with pytest.raises(ConfigError, match="needs the op short_conv, which device='cpu' lacks"):
        open_llm(family("lfm2")[1], device="cpu")


def test_only_a_model_with_long_factors_gets_their_flag(family):
    for case, names in [("phi4-long", ["uses_long_rope"]), ("phi3", [])]:
        spec = describe_model(open_supported(family(case)[1]))
        assert [given.name for given in spec.inputs] == names


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("cohere", {"use_qk_norm": True}),
        ("lfm2", {"layer_types": ["conv"]}),
        ("lfm2", {"layer_types": ["mamba"] * 5}),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(tmp_path, case, keys):
    write_json(tmp_path / "config.json", CONFIGS[case] | keys)
    with pytest.raises(CheckpointError, match=next(iter(keys))):
        describe_model(open_supported(str(tmp_path), load_format="dummy"))
