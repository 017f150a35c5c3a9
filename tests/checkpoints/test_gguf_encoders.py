"""Encoders go from Transformers to GGUF, and must give the same ids and results from there.

The slow test has llama.cpp's own `convert_hf_to_gguf.py` write the files, if it is on the PATH.
"""

import base64
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.families import ENCODER_CONFIGS, open_llm, random_network
from tests.support.small_models import AWKWARD_TEXTS, write_json
from tokenmill import PoolingParams
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import CheckpointError

QUERY, TEXTS = "Hello, World", [*AWKWARD_TEXTS, "Größe [CLS] naïve <s> Ｗide  \u2460"]  # noqa: RUF001
LOGITS = PoolingParams(use_activation=False)
ARCHITECTURES = {"nomic": "nomic-bert", "modernbert": "modern-bert"}
NORMAL, UNKNOWN, CONTROL = gguf.TokenType.NORMAL, gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL


def wordpiece(lowercase=True):
    """A tokenizer as Transformers has it, and the keys that the converter makes of it."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(vocab_size=250, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(AWKWARD_TEXTS[:-1], trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    pieces = [tokenizer.id_to_token(id) for id in range(4, tokenizer.get_vocab_size())]
    keys = {"tokens": special + [p[2:] if p.startswith("##") else f"▁{p}" for p in pieces]}
    keys |= {"model": "bert", "token_type": [CONTROL] * 4 + [NORMAL] * len(pieces)}
    keys |= {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    return tokenizer, keys | ({} if lowercase else {"normalizer.lowercase": False})


def unigram():
    published = hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json")
    normalizer = json.loads(Path(published).read_bytes())["normalizer"]
    table = base64.b64decode(normalizer["precompiled_charsmap"])
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = dict.fromkeys(["▁", "▁Hello", "▁W", "ide", "or", *"".join("".join(TEXTS[:6]).split())])
    scored = [(token, 0.0) for token in special] + [(p, -2.0 - 1 / len(p)) for p in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Precompiled(table)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    keys = {"model": "t5", "tokens": [*special, *pieces], "scores": [score for _, score in scored]}
    keys |= {"token_type": [CONTROL] * 3 + [UNKNOWN] + [NORMAL] * len(pieces)}
    keys |= {"bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3}
    return tokenizer, keys | {"precompiled_charsmap": table}


def write(folder, case, kind, vocabulary, changes=None, **own_keys):
    """The network, and the file that llama.cpp's converter would make of it."""
    network = random_network(ENCODER_CONFIGS[case] | (changes or {}), kind)
    network.save_pretrained(folder)
    config, name = network.config, ARCHITECTURES.get(case, "bert")
    writer = gguf.GGUFWriter(path := folder / "model.gguf", name)
    skipped = 2 if "roberta" in case else 0
    keys = {"block_count": 2, "embedding_length": 128, "feed_forward_length": 192}
    keys |= {"context_length": config.max_position_embeddings - skipped, "attention.head_count": 4}
    keys |= {"attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", 1e-5)}
    keys = {f"{name}.{key}": value for key, value in (keys | own_keys).items()}
    vocabulary = vocabulary | {"token_type_count": getattr(config, "type_vocab_size", 1)}
    for key, value in (keys | {f"tokenizer.ggml.{k}": v for k, v in vocabulary.items()}).items():
        if isinstance(value, list | bytes):
            writer.add_array(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    (architecture,) = (key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.TensorNameMap(architecture, 2)
    for module, tensor in load_file(folder / "model.safetensors").items():
        module = module.removeprefix(f"{network.base_model_prefix}.")
        if module in ("classifier.weight", "classifier.bias"):
            module = module.replace(".", ".out_proj.")
        tensor = tensor[skipped:] if "position_embeddings" in module else tensor
        if not module.startswith("pooler."):  # Older converters squeezed.
            writer.add_tensor(
                names.get_name(module, (".weight", ".bias")), np.atleast_1d(tensor.squeeze())
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return network, str(path)


def first_output(network, encoding):
    has_types = getattr(network.config, "type_vocab_size", 1) > 1
    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if has_types else {}
    with torch.inference_mode():
        return network(torch.tensor([encoding.ids]), **types)[0][0]


def check_embeddings(file, network, tokenizer, pool):
    with open_llm(file) as llm:
        outputs = llm.embed(TEXTS, use_tqdm=False)
    for output, encoding in zip(outputs, tokenizer.encode_batch(TEXTS), strict=True):
        assert output.prompt_token_ids == encoding.ids
        expected = pool(first_output(network, encoding))
        np.testing.assert_allclose(output.outputs.data, expected / expected.norm(), atol=1e-3)


def check_scores(file, network, tokenizer):
    with open_llm(file) as llm:
        outputs = llm.score(QUERY, TEXTS[2:], pooling_params=LOGITS, use_tqdm=False)
    for output, text in zip(outputs, TEXTS[2:], strict=True):
        encoding = tokenizer.encode(QUERY, text)
        assert output.prompt_token_ids == encoding.ids
        expected = first_output(network, encoding).item()
        assert output.outputs.score == pytest.approx(expected, abs=5e-3)


def mean(states):
    return states.mean(0)


MODERN = {"attention.sliding_window": 20, "rope.freq_base": 160_000.0}


@pytest.mark.parametrize(
    ("case", "vocabulary", "keys", "pool"),
    [
        ("bert", wordpiece, {"pooling_type": 2}, lambda states: states[0]),
        ("distilbert", lambda: wordpiece(lowercase=False), {}, mean),
        ("nomic", wordpiece, {"pooling_type": 1, "rope.freq_base": 1000.0}, mean),
        ("modernbert", wordpiece, MODERN | {"pooling_type": 3}, lambda states: states[-1]),
    ],
)
def test_a_file_embeds_as_its_pooling_type_says(tmp_path, case, vocabulary, keys, pool):
    tokenizer, tokenizer_keys = vocabulary()
    network, file = write(tmp_path, case, AutoModel, tokenizer_keys, **keys)
    check_embeddings(file, network, tokenizer, pool)


@pytest.mark.parametrize(
    ("case", "vocabulary", "keys"),
    [
        ("roberta", unigram, {"pooling_type": 4}),
        ("distilbert", wordpiece, {}),
        ("modernbert", wordpiece, MODERN | {"classifier.pooling_type": 2}),
    ],
)
def test_a_file_with_a_head_scores_pairs(tmp_path, case, vocabulary, keys):
    tokenizer, tokenizer_keys = vocabulary()
    kind = AutoModelForSequenceClassification
    network, file = write(tmp_path, case, kind, tokenizer_keys, {"num_labels": 1}, **keys)
    check_scores(file, network, tokenizer)


def test_labels_have_their_names_and_half_a_head_is_refused(tmp_path):
    given = AutoModelForSequenceClassification, wordpiece()[1], {"num_labels": 3}
    names = ["low", "middle", "high"]
    _, file = write(tmp_path / "a", "distilbert", *given, **{"classifier.output_labels": names})
    with open_llm(file) as llm:
        found = llm.classify(QUERY)[0].outputs
    assert (found.label, found.num_classes) == (names[np.argmax(found.probs)], 3)
    with pytest.raises(CheckpointError, match="drops BERT's pooler"):
        open_checkpoint(write(tmp_path / "b", "bert", *given)[1])


NOMIC_KEYS = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC_KEYS |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False)
NOMIC_KEYS |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "published", "scores"),
    [
        ("bert", "google-bert/bert-base-uncased", False),
        ("distilbert", "distilbert/distilbert-base-uncased", True),
        ("roberta", "FacebookAI/roberta-base", True),
        ("xlm-roberta", "FacebookAI/xlm-roberta-base", True),
        ("nomic", "distilbert/distilbert-base-uncased", False),
        ("modernbert", "answerdotai/ModernBERT-base", True),
    ],
)
def test_what_the_converter_writes_of_published_tokenizers(tmp_path, case, published, scores):
    script = shutil.which("convert_hf_to_gguf.py") or pytest.skip("it is not on the PATH")
    theirs = AutoTokenizer.from_pretrained(published)
    theirs.save_pretrained(tmp_path)
    changes = {"vocab_size": len(theirs), "num_labels": 1, "hidden_act": "gelu"}
    changes["pad_token_id"] = theirs.pad_token_id
    changes |= {"hidden_act": "silu", **NOMIC_KEYS} if case == "nomic" else {}
    kind = AutoModelForSequenceClassification if scores else AutoModel
    network = random_network(ENCODER_CONFIGS[case] | changes, kind)
    network.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", config | {"rotary_emb_scale_base": None})
    if case == "xlm-roberta":
        shutil.copy(hf_hub_download(published, "sentencepiece.bpe.model"), tmp_path)
    file = str(tmp_path / "model.gguf")
    subprocess.run(
        [sys.executable, script, tmp_path, "--outfile", file, "--outtype", "f32"], check=True
    )
    if scores:
        check_scores(file, network, theirs.backend_tokenizer)
    else:
        check_embeddings(file, network, theirs.backend_tokenizer, mean)
