"""After an update, an engine gives the bits of a fresh start on the same weights."""

import gc
import os
import shutil
import weakref

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.connectors import transfer_config
from tests.support.live import PROMPT, bits, fresh, open_llm, run, write
from tests.support.vision import ImageEngine, picture, scores_of, write_smolvlm
from tokenmill import SamplingParams
from tokenmill.backends.cpu.runner import CpuRunner
from tokenmill.config.args import EngineArgs
from tokenmill.engine.options import model_source
from tokenmill.errors import CheckpointError, EnginePausedError
from tokenmill.messages.control import Sleep, UpdateWeights
from tokenmill.outputs import WeightVersionSpan

QUERIES = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_tensors_and_checkpoints_in_any_parts(pair, backend, quantization):
    options = {"backend": backend, "quantization": quantization}
    expected = fresh(pair.new, **options)
    with open_llm(pair.old, **options) as llm:
        first, fingerprints = bits(llm), {llm.fingerprint}
        assert run(llm).num_cached_tokens
        llm.update_weights(pair.new)
        output = run(llm)
        assert output.outputs[0] == expected != first
        assert output.num_cached_tokens == 0
        fingerprints.add(llm.fingerprint)

        # Parts of one packed matrix come in different updates, and the caller's arrays change.
        for name, tensor in pair.old_tensors.items():
            llm.update_weights([(name, lent := tensor.copy())])
            lent[...] = np.nan
        assert bits(llm) == first
        assert len(fingerprints | {llm.fingerprint}) == 3


def test_a_subset_leaves_the_rest(pair, tmp_path):
    subset = {QUERIES: pair.new_tensors[QUERIES]}
    mixed = write(tmp_path / "mixed", pair.old_tensors | subset, pair.config)
    save_file(subset, tmp_path / "subset.safetensors")
    for quantization, given in ("int4", subset), (None, tmp_path / "subset.safetensors"):
        with open_llm(pair.old, quantization=quantization) as llm:
            first = bits(llm)
            llm.update_weights(given)
            assert bits(llm) == fresh(mixed, quantization=quantization) != first


def test_a_generator_may_reuse_its_buffer_and_any_float_type_will_do(pair):
    def reusing(dtype):
        buffer = np.zeros(320 * 64, dtype)
        for name, tensor in pair.new_tensors.items():
            view = buffer[: tensor.size].reshape(tensor.shape[::-1]).T
            view[...] = tensor
            yield f"module.{name}", view

    for dtype in (np.float32, np.float64):
        with open_llm(pair.old) as llm:
            llm.update_weights(reusing(dtype))
            assert bits(llm) == pair.new_bits


@pytest.mark.parametrize("stored", [(), ("lm_head",), ("lm_head", "model.embed_tokens")])
def test_a_tied_head_under_either_name_or_both(pair, tmp_path, stored):
    old, new = dict(pair.old_tensors), dict(pair.new_tensors)
    table = new.pop("model.embed_tokens.weight")
    if stored:
        old_table = old.pop("model.embed_tokens.weight")
        old |= {f"{module}.weight": old_table for module in stored}
    with open_llm(write(tmp_path / "old", old, pair.config)) as llm:
        for names in ["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]:
            llm.update_weights(pair.old)
            assert bits(llm) == pair.old_bits
            llm.update_weights(new | {f"{name}.weight": table.copy() for name in names})
            assert bits(llm) == pair.new_bits
        with pytest.raises(CheckpointError, match="differ, but are one tensor"):
            llm.update_weights({"lm_head.weight": table, "model.embed_tokens.weight": -table})


def test_dummy_weights_are_replaced(pair):
    for weights in (pair.new_tensors, pair.new):
        with open_llm(pair.old, load_format="dummy") as llm:
            llm.update_weights(weights)
            assert bits(llm) == pair.new_bits


def test_the_first_files_may_be_overwritten_or_gone(pair, tmp_path):
    folder = shutil.copytree(pair.old, tmp_path / "model")
    with open_llm(str(folder)) as llm:
        write(folder, pair.new_tensors | {"a.stray": np.ones(3, np.float32)}, pair.config)
        llm.update_weights(folder)
        assert bits(llm) == pair.new_bits
        shutil.rmtree(folder)
        llm.update_weights(pair.old_tensors)
        assert bits(llm) == pair.old_bits


def test_int4_takes_no_partner_from_files_that_have_changed(pair, tmp_path):
    folder, keys = shutil.copytree(pair.old, tmp_path / "model"), QUERIES.replace("q_", "k_")
    subset = {QUERIES: pair.new_tensors[QUERIES]}
    mixed = write(tmp_path / "mixed", pair.old_tensors | subset, pair.config)
    with open_llm(str(folder), quantization="int4") as llm:
        write(folder, pair.new_tensors, pair.config)
        with pytest.raises(CheckpointError, match=f"together with '{keys}'"):
            llm.update_weights(subset)
        llm.update_weights({QUERIES: pair.old_tensors[QUERIES], keys: pair.old_tensors[keys]})
        llm.update_weights(subset)
        assert bits(llm) == fresh(mixed, quantization="int4")


def test_a_checkpoint_that_is_rewritten_during_its_update(pair, tmp_path, monkeypatch):
    folder, update = shutil.copytree(pair.new, tmp_path / "model"), CpuRunner.update_weights

    def rewriting(*args, **kwargs):
        write(folder, pair.old_tensors, pair.config)
        update(*args, **kwargs)

    with open_llm(pair.old) as llm:
        monkeypatch.setattr(CpuRunner, "update_weights", rewriting)
        with pytest.raises(CheckpointError, match="changed while they were read"):
            llm.update_weights(folder)
        with pytest.raises(EnginePausedError, match="lacks weights"):
            bits(llm)


def test_what_is_refused_changes_nothing(pair, tmp_path):
    os.mkfifo(tmp_path / "pipe.safetensors")
    new, queries = pair.new_tensors, pair.new_tensors[QUERIES]

    def failing():
        yield from new.items()
        raise CheckpointError("the trainer failed")

    lacking = {name: tensor for name, tensor in new.items() if name != QUERIES}
    cases = {
        "no tensor 'model.nrm.weight'; the closest is 'model.norm.weight'": new
        | {"model.nrm.weight": queries},
        "merge the adapter": {"base_model.model.q_proj.lora_A.weight": queries},
        r"needs the shape \(64, 64\), not \(64, 63\)": new | {QUERIES: queries[:, 1:]},
        "must hold floats, not int8": new | {QUERIES: queries.astype(np.int8)},
        "NumPy array or a PyTorch tensor, not a list": new | {QUERIES: [1.0]},
        "NaN or infinite": new | {QUERIES: queries * np.nan},
        "comes twice": [*new.items(), (QUERIES, queries)],
        r"\(name, tensor\) pairs": list(new.values()),
        "has no tensors": iter(()),
        "the trainer failed": failing(),
        "is not a file or folder": tmp_path / "nothing",
        "pipe.safetensors' is not a file": tmp_path / "pipe.safetensors",
        "x00.safetensors' is not a file": "\0.safetensors",
        "lacks the tensor": write(tmp_path / "lacking", lacking, pair.config),
        "not the same model.*frequencies": write(
            tmp_path / "rope", new, pair.config | {"rope_theta": 5.0}
        ),
    }
    with open_llm(pair.old) as llm:
        fingerprint = llm.fingerprint
        for complaint, weights in cases.items():
            with pytest.raises(CheckpointError, match=complaint):
                llm.update_weights(weights)
            assert bits(llm) == pair.old_bits
        assert (llm.fingerprint, llm.get_weight_version()) == (fingerprint, "default")


def test_no_request_runs_on_an_update_that_failed_or_was_interrupted(pair, monkeypatch):
    spoilt = pair.new_tensors[QUERIES].copy()
    spoilt[-1, -1] = np.inf  # Beyond what is checked ahead.
    with open_llm(pair.old) as llm:
        with pytest.raises(CheckpointError, match=r"infinite.*sent again"):
            llm.update_weights(pair.new_tensors | {QUERIES: spoilt})
        llm.update_weights({QUERIES: pair.new_tensors[QUERIES]})
        with pytest.raises(EnginePausedError, match="lacks weights"):
            bits(llm)
        llm.update_weights(pair.new_tensors)
        assert bits(llm) == pair.new_bits

        def interrupt(*_, **__):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(CpuRunner, "update_weights", interrupt)
            with pytest.raises(KeyboardInterrupt):
                llm.update_weights(pair.old)
        with pytest.raises(EnginePausedError, match="lacks weights"):
            bits(llm)
        llm.update_weights(pair.old)
        assert bits(llm) == pair.old_bits


def test_outputs_carry_the_version(pair):
    with open_llm(pair.old) as llm:
        assert bits(llm).weight_versions == [WeightVersionSpan("default", 0, 6)]
        llm.update_weights(pair.new)
        assert run(llm).weight_version == "1"
        llm.update_weights(pair.new, weight_version="step 7")
        assert bits(llm).weight_versions == [WeightVersionSpan("step 7", 0, 6)]
        llm.start_weight_update()
        for item in pair.old_tensors.items():
            llm.update_weights([item])
        with pytest.raises(EnginePausedError, match="finish_weight_update"):
            bits(llm)
        llm.finish_weight_update()
        assert (bits(llm), run(llm).weight_version) == (pair.old_bits, "3")


def test_a_connector_gives_hits_only_for_the_same_weights(pair, tmp_path):
    options = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path))}
    for is_first in (True, False):  # The second engine finds all that the first has stored.
        with open_llm(pair.old, **options) as llm:
            for weights in (None, pair.new_tensors, pair.new):
                if weights:
                    llm.update_weights(weights)
                output = run(llm)
                assert output.outputs[0] == (pair.new_bits if weights else pair.old_bits)
                assert output.num_cached_tokens == (0 if is_first else 32)


def test_a_tower_and_its_cached_outputs(tmp_path):
    old, new = (write_smolvlm(tmp_path / str(seed), seed) for seed in (0, 1))

    def scores(images):
        return scores_of(images.run(images.request("a{}b", picture()))[0])

    with ImageEngine(new) as images:
        expected = scores(images)
    update = UpdateWeights(model_source(EngineArgs(new)), "", b"", is_whole=True)
    with ImageEngine(old) as images:
        assert scores(images) != expected
        images.engine.control(update)
        assert scores(images) == expected
        for parts in ({"weights", "kv_cache"}, ()):
            images.engine.control(Sleep(frozenset(parts), keeps_weights=False))
        images.engine.control(update)
        assert scores(images) == expected


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs"])
def test_scoring_a_reply_gives_the_logprobs_of_sampling_it(pair, quantization, mode):
    sampling = SamplingParams(n=3, max_tokens=40, logprobs=3, seed=5, ignore_eos=True)
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=3)
    options = {"quantization": quantization, "logprobs_mode": mode, "max_num_batched_tokens": 32}
    with open_llm(pair.old, **options) as llm:
        llm.update_weights(pair.new_tensors)
        replies = run(llm, PROMPT, sampling).outputs
        assert len({tuple(reply.token_ids) for reply in replies}) == 3
        for reply in replies:
            whole = {"prompt_token_ids": PROMPT["prompt_token_ids"] + reply.token_ids}
            assert run(llm, whole, scoring).prompt_logprobs[-40:] == reply.logprobs


def test_dropping_an_updated_model_frees_it_at_once(pair):
    llm = open_llm(pair.old)
    llm.update_weights(pair.new_tensors)
    watched = weakref.ref(llm)
    gc.disable()
    try:
        del llm
        assert watched() is None
    finally:
        gc.enable()
