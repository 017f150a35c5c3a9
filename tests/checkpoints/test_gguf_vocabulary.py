import io
import json
import random
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from tests.support.small_models import AWKWARD_TEXTS, bpe_metadata, small_tokenizer, write_gguf
from tokenmill.checkpoints.vocabularies.byte_level import PRE_TOKENIZERS, byte_level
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


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_turn_markers_that_are_typed_as_normal_stay_whole(tmp_path, model):
    markers = ["<start_of_turn>", "<end_of_turn>", "<|stop|>"]
    metadata = bpe_metadata(small_tokenizer(), "gpt-2")
    metadata["tokenizer.ggml.tokens"] += [*markers, "<b>"]
    metadata["tokenizer.ggml.token_type"] += [1] * 4
    metadata |= {"tokenizer.ggml.model": model, "tokenizer.ggml.scores": [0.0] * 304}
    checkpoint = open_with(tmp_path, metadata | {"tokenizer.ggml.eos_token_id": 302})
    encode = checkpoint.text.tokenizer.encode
    assert encode("".join(markers), add_special_tokens=False).ids == [300, 301, 302]
    assert 303 not in encode("<b>").ids
    assert checkpoint.eos_token_ids == {3, 301, 302}


@pytest.mark.parametrize(
    ("pre", "text", "pieces"),
    [
        ("falcon3", "It's 12345", "It|'s| |123|45"),
        ("command-r", "It's 123", "It|'s| |1|2|3"),
        ("falcon", "a+=b 12345", "a|+=|b| |123|45"),
        ("deepseek-coder", "x_1 = 12\n\ny", "x|_|1| = |1|2|\n|\n|y"),
        ("deepseek-llm", "caf\xe9 12 \u4f60\u597d, a  ", "caf|\xe9| |12| |\u4f60\u597d|,| a|  "),
        ("deepseek-v3", "a.b(1234)\u4f60a", "a|.b|(|123|4|)|\u4f60|a"),
        (
            "qwen35",
            "\u0928\u092e\u0938\u094d\u0924\u0947!",
            "\u0928\u092e\u0938\u094d\u0924\u0947|!",
        ),
        ("seed-coder", "f();\n", "f|();|\n"),
        ("llama4", "parseJSON isn't", "parse|JSON| isn't"),
        ("poro-chat", "a-b, c12", "a-b|,| c12"),
        ("viking", "a-b, c12", "a-b|,| c|1|2"),
        ("superbpe", "by the way 12345", "by the way |12|345"),
    ],
)
def test_a_pre_tokenizer_cuts_text_as_its_patterns_in_llama_cpp_do(tmp_path, pre, text, pieces):
    tokenizer = open_with(tmp_path, {"tokenizer.ggml.pre": pre}).text.tokenizer
    spans = [span for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:end] for start, end in spans) == pieces


def test_every_pre_tokenizer_loses_no_text():
    model = json.loads(small_tokenizer())["model"]
    merges, text = list(map(tuple, model["merges"])), "".join(AWKWARD_TEXTS)
    for preset in set(PRE_TOKENIZERS.values()):
        tokenizer = byte_level("file", model["vocab"], merges, preset)
        expected = unicodedata.normalize("NFC", text) if preset.nfc else text
        assert tokenizer.decode(tokenizer.encode(text).ids) == expected


def test_gemma4_gives_the_ids_of_transformers(tmp_path):
    from transformers import GemmaTokenizer

    merges = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("\n", "\n"), ("▁", "▁"), ("b", "▁a")]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>", "<|tool_response>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab\n"]
    tokens += map("".join, merges)
    original = GemmaTokenizer({token: id for id, token in enumerate(tokens)}, merges)
    values = {"model": "gemma4", "tokens": tokens, "merges": list(map(" ".join, merges))}
    values |= {"token_type": [3] * 6 + [4] + [6] * 256 + [1] * 10, "add_bos_token": False}
    values |= {"bos_token_id": 2, "eos_token_id": 1, "unknown_token_id": 3}
    checkpoint = open_with(tmp_path, {f"tokenizer.ggml.{key}": v for key, v in values.items()})
    assert checkpoint.eos_token_ids == {1, 5, 6}
    for text in [*AWKWARD_TEXTS, "ab ab   a\n\n\nb a"]:
        ids = checkpoint.text.tokenizer.encode(text).ids
        assert ids == [2, *original.encode(text, add_special_tokens=False)]
        assert checkpoint.text.tokenizer.decode(ids[1:], False) == original.decode(ids[1:])


@pytest.mark.parametrize(
    ("markers", "endings"),
    [(["<|end|>", "<|return|>", "<|call|>"], {301, 302}), (["<|end|>", "<|call|>"], {300})],
)
def test_the_end_of_a_harmony_message_does_not_end_the_reply(tmp_path, markers, endings):
    metadata = bpe_metadata(small_tokenizer(), "gpt-4o")
    metadata["tokenizer.ggml.tokens"] += markers
    metadata["tokenizer.ggml.token_type"] += [3] * len(markers)
    assert open_with(tmp_path, metadata).eos_token_ids == {2, 3, *endings}


@pytest.mark.parametrize("nfc", [None, True])
def test_a_file_may_ask_for_composed_characters(tmp_path, nfc):
    metadata = {"tokenizer.ggml.pre": "minimax-m2", "tokenizer.ggml.normalizer.nfc": nfc}
    tokenizer = open_with(tmp_path, metadata).text.tokenizer
    assert tokenizer.decode(tokenizer.encode("e\u0301").ids) == ("\xe9" if nfc else "e\u0301")
