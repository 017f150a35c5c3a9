import dataclasses
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tokenmill.checkpoints import open_adapter
from tokenmill.checkpoints.checkpoint import QuantizedMatrix, StoredTensor
from tokenmill.config.sections import ModelConfig
from tokenmill.errors import CheckpointError
from tokenmill.lora.reader import read_adapter

MODULES = llama_modules(TINY_LLAMA)
MODEL = ModelConfig("meta-llama/Llama-3.1-8B-Instruct", 100, 100, linear_modules=MODULES)
QUERY = "model.layers.0.self_attn.q_proj"
DOWN, UP = (f"base_model.model.{QUERY}.lora_{factor}.weight" for factor in "AB")


def read(folder, model=MODEL, **tables):
    return read_adapter(open_adapter(str(folder)), model, 8, lambda: tables)


def rewrite(folder, edit):
    path = Path(folder, "adapter_model.safetensors")
    save_file(edit(load_file(path)), path)
    return folder


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"use_qalora": True}, "use_qalora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"a_later_invention": 1}, "a_later_invention"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'"),
        ({"init_lora_weights": "loftq"}, "changes the base weights"),
        ({"rank": 9}, "rank 9, but max_lora_rank is 8"),
        ({"r": 2}, "the rank 2, but its lora_A is"),
        ({"r": 0}, "the rank 0"),
        ({"r": "4"}, "'r' in its adapter_config.json is '4'.* a whole number"),
        ({"lora_alpha": None}, "'lora_alpha' .* is None.* a number"),
        ({"lora_alpha": float("nan")}, "'lora_alpha' .* is nan.* a finite number"),
        ({"use_rslora": "no"}, "'use_rslora' .* true or false"),
        ({"rank_pattern": [4]}, "'rank_pattern' .* an object"),
        ({"alpha_pattern": {"q_proj": "4"}}, "'alpha_pattern.q_proj' .* a number"),
        ({"alpha_pattern": {"(": 4}}, "alpha_pattern has a key"),
        ({"rank_pattern": {"a{99999999999999999999}": 4}}, "rank_pattern has a key"),
        ({"base_model_name_or_path": "meta-llama/Llama-3-8B"}, "another base model: .*Llama-3-8B"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tmp_path, config, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        read(write_adapter(tmp_path, MODULES, **config))


def test_every_key_of_peft_passes_at_its_default(tmp_path):
    from peft import LoraConfig

    expected = read(write_adapter(tmp_path, MODULES, targets=["q_proj"]))
    LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"]).save_pretrained(tmp_path)
    assert read(tmp_path) == expected


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ("model.embed_tokens.lora_embedding_A", "lacks the lora_B of model.embed_tokens"),
        (f"{QUERY}.base_layer.weight", "q_proj.base_layer.weight"),
        (f"{QUERY}.base_layer.bias", "no biases"),
        (f"{QUERY}.lora_magnitude_vector", "lora_magnitude_vector"),
        ("lm_head.lora_A.weight", "lacks the lora_B of lm_head"),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_named(tmp_path, extra, complaint):
    folder = write_adapter(tmp_path, MODULES)
    rewrite(folder, lambda tensors: tensors | {f"base_model.model.{extra}": tensors[DOWN]})
    with pytest.raises(CheckpointError, match=complaint):
        read(folder)


@pytest.mark.parametrize(
    ("modules", "evidence"),
    [
        (llama_modules(TINY_LLAMA | {"hidden_size": 32}), r"\(a/b\): its .* \(32, 160\), not"),
        (llama_modules(TINY_LLAMA | {"num_hidden_layers": 3}), r"\(a/b\): it changes .*layers\.2"),
        (llama_modules(TINY_LLAMA | {"num_hidden_layers": 1}), r"nothing for model\.layers\.1"),
        ({"transformer.h.0.attn.c_attn": (192, 64)}, "c_attn, but .* only q_proj, k_proj"),
    ],
)
def test_an_adapter_of_another_shape_is_refused(tmp_path, modules, evidence):
    write_adapter(tmp_path, modules, base_model_name_or_path="a/b", target_modules=["q_proj"])
    with pytest.raises(CheckpointError, match=evidence) as refusal:
        read(tmp_path)
    assert "another base model" in str(refusal.value)


@pytest.mark.parametrize(
    ("base", "served", "warns"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "a/Llama-3.1-8B-Instruct-AWQ-INT4", False),
        ("meta-llama/Llama-3.1-8B-Instruct", "a/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M", False),
        ("/data/runs/base", MODEL.name, False),
        ("meta-llama/Llama-3.1-8B", "/srv/model", False),
        ("meta-llama/Llama-3.1-8B", MODEL.name, True),
    ],
)
def test_other_names_of_the_base_model_pass(tmp_path, caplog, base, served, warns):
    folder = write_adapter(tmp_path, MODULES, base_model_name_or_path=base)
    assert read(folder, dataclasses.replace(MODEL, name=served)).deltas.keys() == MODULES.keys()
    assert (base in caplog.text) == warns


def test_the_class_that_held_the_model_does_not_matter(tmp_path):
    bare = {name.removeprefix("model."): shape for name, shape in MODULES.items()}
    assert read(write_adapter(tmp_path / "a", bare)) == read(write_adapter(tmp_path / "b", MODULES))


def test_the_digest_covers_weights_and_scaling_and_nothing_else(tmp_path):
    settings = [{}, {"seed": 1}, {"lora_alpha": 9}, {"use_rslora": True}, {"lora_dropout": 0.5}]
    digests = [read(write_adapter(tmp_path, MODULES, **each)).digest for each in settings]
    assert len(set(digests)) == 4
    assert digests[0] == digests[4]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_weights_are_widened_before_scaling(tmp_path, dtype):
    stored = {}

    def narrow(tensors):
        stored.update({name: tensor.astype(dtype) for name, tensor in tensors.items()})
        return stored

    down, up = read(rewrite(write_adapter(tmp_path, MODULES, lora_alpha=12), narrow)).deltas[QUERY]
    assert np.array_equal(down, stored[DOWN].astype(np.float32))
    assert np.array_equal(up, stored[UP].astype(np.float32) * 3)


def in_bits(matrix, bits):
    groups = matrix.reshape(len(matrix), -1, 32)
    scales = np.abs(groups).max(axis=2) / (2 ** (bits - 1) - 1)
    codes = np.rint(groups / scales[..., None]) + 2 ** (bits - 1)
    return QuantizedMatrix(bits, codes.astype(np.uint8).reshape(matrix.shape), scales)


@pytest.mark.parametrize(
    "held",
    [
        lambda matrix: matrix,
        lambda matrix: matrix.astype(np.float16),
        lambda matrix: matrix.astype(ml_dtypes.bfloat16),
        lambda matrix: in_bits(matrix, 8),
        lambda matrix: in_bits(matrix, 4),
    ],
)
@pytest.mark.parametrize(
    ("role", "name"), [("head", "lm_head.base_layer"), ("embedding", "model.embed_tokens")]
)
def test_a_copy_of_the_models_own_table_may_differ_by_rounding_only(tmp_path, held, role, name):
    matrix = np.random.default_rng(0).standard_normal((5000, 64), np.float32)
    own = {role: StoredTensor("own", matrix.shape, matrix.nbytes, lambda: held(matrix))}
    expected = read(write_adapter(tmp_path, MODULES))

    def read_with(copy):
        rewrite(tmp_path, lambda tensors: tensors | {f"base_model.model.{name}.weight": copy})
        return read(tmp_path, **own)

    assert read_with(matrix) == expected
    for last_row in (matrix[0], matrix[-1] * np.nan):
        with pytest.raises(CheckpointError, match=f"{name}.weight.* {role} and has other values"):
            read_with(np.vstack([matrix[:-1], last_row]))
    with pytest.raises(CheckpointError, match=r"shape \(5002, 64\), not \(5000, 64\).*resized"):
        read_with(np.vstack([matrix, matrix[:2]]))


def test_a_diverged_or_empty_adapter_is_refused(tmp_path):
    def spoil(tensors):
        tensors[DOWN][-1, -1] = np.inf
        return tensors

    with pytest.raises(CheckpointError, match="NaN or infinite"):
        read(rewrite(write_adapter(tmp_path, MODULES), spoil))
    with pytest.raises(CheckpointError, match="changes no layer"):
        read(rewrite(tmp_path, lambda _: {}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_reads_the_same(tmp_path, encoding):
    expected, path = read(write_adapter(tmp_path, MODULES)), tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert read(tmp_path) == expected


@pytest.mark.parametrize(
    ("module", "tokens", "complaint"),
    [("embed_tokens", 101, r"shape \(64, 101\), not \(64, 100\)"), ("wpe", 100, "can change only")],
)
def test_only_the_models_own_token_embedding_can_be_adapted(tmp_path, module, tokens, complaint):
    write_adapter(tmp_path, {f"model.{module}": (64, tokens)})
    with pytest.raises(CheckpointError, match=complaint):
        read(tmp_path, embedding=StoredTensor("table", (100, 64), 0, None))
