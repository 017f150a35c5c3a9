"""Random weights from a config alone."""

import numpy as np
import pytest

from tests.support.families import CONFIGS, ENCODER_CONFIGS, open_llm
from tests.support.small_models import CONFIG, write_folder, write_gguf, write_json
from tokenmill import SamplingParams
from tokenmill.checkpoints import open_checkpoint, views
from tokenmill.config.args import EngineArgs
from tokenmill.engine.footprint import estimate_memory
from tokenmill.errors import CheckpointError


@pytest.mark.parametrize("case", CONFIGS)
def test_a_decoder_runs_from_its_config(tmp_path, case):
    write_json(tmp_path / "config.json", CONFIGS[case])
    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=0, seed=0)
    with open_llm(tmp_path, load_format="dummy") as llm:
        (output,) = llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
    reply = output.outputs[0]
    assert len(reply.token_ids) == 5
    assert reply.text
    # Small weights give every token about the same chance.
    assert reply.cumulative_logprob / 5 == pytest.approx(-np.log(320), abs=1)


@pytest.mark.parametrize(
    "case", ["llama-odd", "gemma2", "gemma4-moe", "lfm2", "deepseek-v3", "qwen3.5", "granite4-h"]
)
def test_the_estimate_of_a_cache_is_the_cache_that_a_start_gives(tmp_path, case):
    """One case for each kind of cache. The padding of a recurrent head is not estimated."""
    write_json(tmp_path / "config.json", CONFIGS[case])
    (tmp_path / "model.safetensors").touch()
    options = {"kv_cache_memory_bytes": 2**20, "kv_cache_dtype": "float16", "max_model_len": 128}
    options["max_num_seqs"] = 256
    room = estimate_memory(EngineArgs(str(tmp_path), **options)).room(2**40)
    with open_llm(tmp_path, load_format="dummy", **options) as llm:
        real = llm.config.scheduler
    assert room.longest_request == 128
    assert room.num_requests == min(real.max_running, real.num_blocks // real.most_blocks(128))


def test_an_encoder_runs_from_its_config(tmp_path):
    write_json(tmp_path / "config.json", ENCODER_CONFIGS["roberta"])
    with open_llm(tmp_path, load_format="dummy") as llm:
        first, second = (o.outputs.embedding for o in llm.embed(["a", "b"], use_tqdm=False))
    assert np.isfinite(first).all()
    assert first != second


@pytest.mark.parametrize(("declared", "expected"), [(None, "bfloat16"), ("float16", "float16")])
def test_ranks_cut_their_parts_from_the_same_tensor(tmp_path, declared, expected):
    write_json(tmp_path / "config.json", CONFIG | {"torch_dtype": declared})
    first, second = (open_checkpoint(str(tmp_path), load_format="dummy") for _ in range(2))
    whole = first.invent("a.weight", (3000, 1000)).read()
    assert whole.dtype.name == expected
    assert len(np.unique(whole[:, :8].astype(np.float32), axis=0)) == 3000
    part = views.rows(second.invent("a.weight", (3000, 1000)), range(900, 2500))
    assert np.array_equal(part.read(), whole[900:2500])
    assert not np.array_equal(first.invent("b.weight", (3000, 1000)).read(), whole)


def test_a_run_of_rows_is_not_made_but_shared(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    tensor = open_checkpoint(str(tmp_path), load_format="dummy").invent("a.weight", (5000, 4096))
    first, second, last = (run.read() for _, run in views.in_runs(tensor, 8 << 20))
    assert np.shares_memory(first, second)
    assert not first.flags.writeable
    assert np.concatenate([first, second, last]).tobytes() == tensor.read().tobytes()


def test_the_tokenizer_is_downloaded_but_no_weights(hub):
    write_folder(hub.root / "main")
    checkpoint = open_checkpoint("owner/model", load_format="dummy")
    assert checkpoint.text.special_tokens["eos_token"] == "</s>"
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json", "tokenizer_config.json"]


def test_what_it_cannot_imitate_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="names a GGUF file"):
        open_checkpoint(write_gguf(tmp_path / "m.gguf"), load_format="dummy")
    with pytest.raises(CheckpointError, match=r"needs a config\.json"):
        open_checkpoint(str(tmp_path), load_format="dummy")
    write_json(tmp_path / "config.json", CONFIG | {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(CheckpointError, match="makes only floats"):
        open_checkpoint(str(tmp_path), load_format="dummy")
