import json
import math

import numpy as np
import pytest

from benchmarks import random_qwen, to_gguf
from benchmarks.peers import Peers
from tokenmill.config.sections import Shard
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.registry import describe_model, open_supported

TINY = {
    "vocab_size": 49_152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def test_the_shape_has_the_published_number_of_weights():
    assert sum(map(math.prod, random_qwen.shapes(random_qwen.SIZES).values())) == 752_393_024


def test_both_files_hold_the_same_hybrid(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(random_qwen, "SIZES", random_qwen.SIZES | TINY)
    random_qwen.write(tmp_path, tokenizer=tiny_model)
    file = Peers(tmp_path / "peers").model(str(tmp_path), "llama.cpp-split", "int8")
    floats, codes = (describe_model(open_supported(str(path))) for path in (tmp_path, file))
    assert floats.cache_rules.is_recurrent
    for tensor, read_back in zip(floats.tensors(Shard()), codes.tensors(Shard()), strict=True):
        expected = tensor.read_float32()
        step = np.abs(expected).max() / 127
        np.testing.assert_allclose(read_back.read_float32(), expected, atol=step)
    with pytest.raises(ConfigError, match="not an empty folder"):
        random_qwen.write(tmp_path, tokenizer=tiny_model)

    # Transformers has defaults for these, which a file without them would not get.
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="leaves out mrope_section, partial_rotary_factor"):
        to_gguf.convert(str(tmp_path), tmp_path / "other.gguf", "f16")
