"""Checkpoints with a vocabulary of a few hundred tokens, which open in a millisecond."""

import functools
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.models import TINY_LLAMA, llama_tensors

AWKWARD_TEXTS = [
    "",
    " ",
    "Hello, world! I'M sure they'll say it's 1234567.89, HelloWorld/JSONParser\n",
    "  leading and trailing   ",
    "tabs\t\tand\r\nCRLF\n\n\n  indented \n",
    "def f(x):\n" + " " * 37 + "return x**2  # 2nd",
    "你好，世界！こんにちは 한국어 ไทย مرحبا नमस्ते",  # noqa: RUF001
    "caf\u00e9 cafe\u0301 \ufb01 \u00a0\u200b\u2581 \u0663\u00bd",
    "👩‍👩‍👧 🇫🇷 \x00\x7f \U0010fffd",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_end|>"]
CONFIG = TINY_LLAMA | {"vocab_size": 320, "intermediate_size": 32, "tie_word_embeddings": False}
CONFIG |= {"hidden_size": 32, "num_attention_heads": 4}


@functools.cache
def small_tokenizer() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(AWKWARD_TEXTS, trainer)
    return tokenizer.to_str(pretty=True)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def write_folder(folder, shards=1, **changes):
    """Returns the tensors. `changes` edit the config."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", CONFIG | changes)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    (folder / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    tensors = llama_tensors(CONFIG)
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": places})
    return tensors


def bpe_metadata(tokenizer_json, pre):
    spec = json.loads(tokenizer_json)
    added = {token["id"]: token for token in spec["added_tokens"]}
    by_id = {id: token for token, id in spec["model"]["vocab"].items()}
    by_id |= {id: token["content"] for id, token in added.items()}
    ids = range(len(by_id))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [by_id[id] for id in ids],
        "tokenizer.ggml.token_type": [4 - added[i]["special"] if i in added else 1 for i in ids],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in spec["model"]["merges"]],
    }


def gguf_tensors(tensors, config=CONFIG, architecture="llama", pair_rotary=True):
    """Renames with the gguf package's table, and reorders rotary rows as llama.cpp wants them."""
    gguf = pytest.importorskip("gguf")  # `make test-gpu` does without it.
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    converted = {}
    for name, tensor in tensors.items():
        if pair_rotary and ("q_proj" in name or "k_proj" in name):
            size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            within = [row for pair in range(size // 2) for row in (pair, pair + size // 2)]
            tensor = tensor[[head + row for head in range(0, len(tensor), size) for row in within]]
        converted[names.get_name(name, (".weight", ".bias"))] = tensor.astype(np.float32)
    return converted


def write_gguf(path, tensors=None, metadata=None, config=CONFIG, architecture="llama", **options):
    """A tensor is an array or (bytes, type). None drops a key; `{}` in one is the architecture."""
    if tensors is None:
        tensors = gguf_tensors(llama_tensors(config), config)
    values = {
        "{}.block_count": config["num_hidden_layers"],
        "{}.context_length": config["max_position_embeddings"],
        "{}.embedding_length": config["hidden_size"],
        "{}.feed_forward_length": config["intermediate_size"],
        "{}.attention.head_count": config["num_attention_heads"],
        "{}.attention.head_count_kv": config["num_key_value_heads"],
        "{}.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "{}.rope.freq_base": config["rope_theta"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        **bpe_metadata(small_tokenizer(), "gpt-2"),
        **(metadata or {}),
    }
    return write_raw_gguf(path, architecture, values, tensors, **options)


def write_raw_gguf(path, architecture, values, tensors, **options):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key.format(architecture), value)
        elif value is not None:
            writer.add_key_value(
                key.format(architecture), value, gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def assert_same_weights(checkpoint, tensors):
    assert set(checkpoint.tensors) == set(tensors)
    for name, tensor in tensors.items():
        assert checkpoint.tensors[name].shape == tensor.shape
        assert np.array_equal(checkpoint.tensors[name].read_float32(), tensor.astype(np.float32))
