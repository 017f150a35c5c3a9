import io
import json
import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from tests.support.small_models import AWKWARD_TEXTS, bpe_metadata, small_tokenizer, write_gguf
from tokenmill.models.registry import open_supported


def shuffled_texts():
    rng, joined = random.Random(0), "".join(AWKWARD_TEXTS)
    starts = [[rng.randrange(len(joined)) for _ in range(8)] for _ in range(200)]
    return ["".join(joined[at : at + rng.randrange(9)] for at in row) for row in starts]


TEXTS = [*AWKWARD_TEXTS, *shuffled_texts()]


def open_with(tmp_path, metadata):
    return open_supported(write_gguf(tmp_path / "m.gguf", metadata=metadata))


def test_smollm_gives_the_original_ids(tmp_path, tiny_model):
    original = Tokenizer.from_file(str(Path(tiny_model, "tokenizer.json")))
    tokenizer = open_with(tmp_path, bpe_metadata(original.to_str(), "smollm")).text.tokenizer
    for text in [*TEXTS, "<|im_start|>user\n hi<|im_end|>\n"]:
        ids = original.encode(text).ids
        assert tokenizer.encode(text).ids == ids
        assert tokenizer.decode(ids) == original.decode(ids)


def test_byte_level_families_cut_text_as_transformers_does(tmp_path):
    from transformers import GPT2Tokenizer, Qwen2Tokenizer
    from transformers.convert_slow_tokenizer import TikTokenConverter

    llama3 = Tokenizer.from_str(small_tokenizer())
    llama3.normalizer = normalizers.Sequence([])
    llama3.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )

    def cut(tokenizer, text):
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        return tokenizer.pre_tokenizer.pre_tokenize_str(text)

    for name, original in {
        "gpt-2": GPT2Tokenizer().backend_tokenizer,
        "qwen2": Qwen2Tokenizer().backend_tokenizer,
        "llama-bpe": llama3,
    }.items():
        tokenizer = open_with(tmp_path, {"tokenizer.ggml.pre": name}).text.tokenizer
        assert [cut(tokenizer, text) for text in TEXTS] == [cut(original, text) for text in TEXTS]


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_gives_the_original_ids(tmp_path, prefix):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*Path(json.__file__).read_text().splitlines(), *AWKWARD_TEXTS[:7]]),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.add_space_prefix": prefix,
        "tokenizer.ggml.tokens": [original.id_to_piece(id) for id in ids],
        "tokenizer.ggml.scores": [original.get_score(id) for id in ids],
        "tokenizer.ggml.token_type": [2, 3, 3, *(6 if original.is_byte(i) else 1 for i in ids[3:])],
    }
    tokenizer = open_with(tmp_path, metadata).text.tokenizer
    for text in TEXTS:
        expected = original.encode(text, add_bos=True)
        assert tokenizer.encode(text).ids == expected
        assert tokenizer.decode(expected) == original.decode(expected)


@pytest.mark.parametrize(
    ("architecture", "name", "after_role"),
    [("phi3", "My tune", ["▁a"]), ("llama", "Phi 3.5", ["▁a"]), ("llama", "Zephyr", [*"▁\na"])],
)
def test_phi3_drops_the_space_after_its_roles(tmp_path, architecture, name, after_role):
    metadata = {
        "general.name": name,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<|user|>", "▁", "a", "\n", "▁a"],
        "tokenizer.ggml.scores": [0.0] * 8,
        "tokenizer.ggml.token_type": [2, 3, 3, 3, 1, 1, 1, 1],
    }
    path = write_gguf(tmp_path / "m.gguf", metadata=metadata, architecture=architecture)
    tokenizer = open_supported(path).text.tokenizer
    ids = tokenizer.encode("<s>\n<|user|>\na", add_special_tokens=False).ids
    assert list(map(tokenizer.id_to_token, ids)) == ["<s>", "▁", "\n", "<|user|>", *after_role]


@pytest.mark.parametrize(
    ("pre", "bos", "eos", "expected"),
    [
        ("gpt-2", None, None, [3]),
        ("gpt-2", True, True, [1, 3, 2]),
        ("llama-bpe", None, None, [1, 3]),
        ("llama-bpe", False, None, [3]),
    ],
)
def test_bos_and_eos_are_added_as_declared(tmp_path, pre, bos, eos, expected):
    values = {"pre": pre, "add_bos_token": bos, "add_eos_token": eos}
    checkpoint = open_with(tmp_path, {f"tokenizer.ggml.{key}": v for key, v in values.items()})
    assert checkpoint.text.tokenizer.encode("<|im_end|>").ids == expected


def test_templates_endings_and_token_kinds(tmp_path):
    metadata = bpe_metadata(small_tokenizer(), "gpt-2")
    metadata["tokenizer.ggml.tokens"] += ["<think>", "<stop>", "[PAD302]"]
    metadata["tokenizer.ggml.token_type"] += [4, 3, 5]
    metadata["tokenizer.ggml.eot_token_id"] = 301
    metadata |= {"tokenizer.chat_template": "one", "tokenizer.chat_template.tool_use": "two"}
    checkpoint = open_with(tmp_path, metadata)
    assert checkpoint.eos_token_ids == {2, 3, 301}
    assert checkpoint.text.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    assert checkpoint.text.chat_templates == {"default": "one", "tool_use": "two"}
    assert checkpoint.text.tokenizer.encode("<think><stop>").ids == [300, 301]
    assert checkpoint.text.tokenizer.decode([300, 301, 302]) == "<think>"


def test_an_unnamed_pre_tokenizer_gets_a_warning(tmp_path, caplog):
    open_with(tmp_path, {"tokenizer.ggml.pre": None})
    assert "does not name its pre-tokenizer" in caplog.text
