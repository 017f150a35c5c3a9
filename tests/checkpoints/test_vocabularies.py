"""Folders without a tokenizer.json, and older ones with it, against `AutoTokenizer`."""

import functools
import io
import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.small_models import AWKWARD_TEXTS, CONFIG, small_tokenizer, write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import CheckpointError

TEXTS = [*AWKWARD_TEXTS, "<s>a <|im_end|> b</s> c", "<tool>x <new> y<tool>z", "[MASK] <mask> Café"]
ADDED = {"additional_special_tokens": ["<new>"]}


@functools.cache
def sentencepiece_model(**options):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*Path(json.__file__).read_text().splitlines(), *AWKWARD_TEXTS[:7]]),
        model_writer=model,
        vocab_size=700,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return model.getvalue()


def llama_pieces(**options):
    return sentencepiece_model(
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        **options,
    )


def byte_level_files(*special):
    model = json.loads(small_tokenizer())["model"]
    vocab = model["vocab"] | {token: 300 + index for index, token in enumerate(special)}
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {
        "vocab.json": json.dumps(vocab).encode(),
        "merges.txt": f"#version: 0.2\n{merges}".encode(),
    }


def wordpiece_files():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "Café", "cafe", "hello", "世"]
    letters = [prefix + letter for letter in "HWabcdefhilnorstw" for prefix in ("", "##")]
    return {"vocab.txt": "\n".join([*words, *letters, ""]).encode()}


def late_spaces():
    """As in Llama's vocabulary, runs of spaces have early ids and the worst score."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(llama_pieces(allow_whitespace_only_pieces=True))
    for piece in model.pieces:
        piece.score = piece.score if piece.piece.strip("▁") else -1e9
    return {"tokenizer.model": model.SerializeToString()}


FILES = {
    "late spaces": late_spaces,
    "wordpiece": wordpiece_files,
    "gpt2": lambda: byte_level_files("<|endoftext|>"),
    "roberta": lambda: byte_level_files("<pad>", "<mask>"),
    "llama": lambda: {"tokenizer.model": llama_pieces()},
    "symbols": lambda: {"tokenizer.model": llama_pieces(user_defined_symbols="<tool>,<spare>")},
    "no prefix": lambda: {"tokenizer.model": llama_pieces(add_dummy_prefix=False)},
    "unigram": lambda: {"tokenizer.model": sentencepiece_model()},
    "xlm-roberta": lambda: {"sentencepiece.bpe.model": sentencepiece_model()},
}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}


def write(folder, model_type, files, settings):
    (folder / "tokenizer.json").unlink()
    write_json(folder / "config.json", CONFIG | {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", settings)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return str(folder)


def assert_same_as_auto_tokenizer(model):
    from transformers import AutoTokenizer

    expected, ours = AutoTokenizer.from_pretrained(model), open_checkpoint(model).text.tokenizer
    for text in TEXTS:
        ids = expected.encode(text)
        assert ours.encode(text).ids == ids, text
        for skip in (False, True):
            assert ours.decode(ids, skip) == expected.backend_tokenizer.decode(ids, skip)
    pair, expected_pair = ours.encode("a b", "c"), expected.backend_tokenizer.encode("a b", "c")
    assert pair.ids == expected_pair.ids
    return pair.type_ids == expected_pair.type_ids


@pytest.mark.parametrize(
    ("model_type", "files", "settings"),
    [
        ("bert", "wordpiece", {}),
        ("bert", "wordpiece", {"do_lower_case": False, "tokenize_chinese_chars": False} | ADDED),
        ("gpt2", "gpt2", {}),
        ("llama", "gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True} | ADDED),
        ("qwen3", "gpt2", {"eos_token": "<|im_end|>"}),
        ("roberta", "roberta", {}),
        ("roberta", "roberta", {"add_prefix_space": True}),
        ("xlm-roberta", "xlm-roberta", {}),
        ("llama", "llama", LLAMA | ADDED),
        ("llama", "llama", LLAMA | {"legacy": True, "add_eos_token": True}),
        ("llama", "symbols", LLAMA | {"add_prefix_space": False}),
        ("llama", "late spaces", LLAMA),
        ("mistral", "late spaces", LLAMA),
        ("mistral", "symbols", LLAMA | {"legacy": False}),
        ("phi3", "symbols", LLAMA | {"added_tokens_decoder": {"4": {"content": "<new>"}}}),
        ("llama", "no prefix", {}),
        ("llama", "unigram", {}),
    ],
)
def test_vocabulary_files_give_the_ids_of_transformers(folder, model_type, files, settings):
    has_same_types = assert_same_as_auto_tokenizer(
        write(folder, model_type, FILES[files](), settings)
    )
    assert has_same_types or "bert" not in model_type


def test_gemma_gets_the_ids_of_sentencepiece(folder):
    """Transformers cannot read its tokenizer.model alone."""
    import sentencepiece

    settings = LLAMA | {"tokenizer_class": "GemmaTokenizer"}
    model = write(folder, "gemma2", FILES["no prefix"](), settings)
    ours = open_checkpoint(model).text.tokenizer
    original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert [ours.encode(t).ids for t in AWKWARD_TEXTS] == original.encode(
        AWKWARD_TEXTS, add_bos=True
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "has_space"),
    [
        ("llama", {"legacy": False}, False),
        ("llama", {}, False),
        ("llama", {"legacy": True}, True),
        ("llama", {"legacy": True, "add_prefix_space": False}, False),
        ("llama", {"legacy": False, "tokenizer_class": "PreTrainedTokenizerFast"}, True),
        ("phi3", {"legacy": False}, True),
    ],
)
def test_legacy_decides_on_the_space_after_a_special_token(folder, model_type, settings, has_space):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens([AddedToken("<tool>", normalized=True)])
    model = write(
        folder, model_type, {"tokenizer.json": tokenizer.to_str().encode()}, LLAMA | settings
    )
    assert_same_as_auto_tokenizer(model)
    tokens = open_checkpoint(model).text.tokenizer.encode("</s>a").tokens
    assert tokens[-1] == ("▁a" if has_space else "a")


@pytest.mark.parametrize(
    ("normalizer", "split"),
    [
        (normalizers.Replace(" ", "▁"), None),  # Yi has no space in front.
        (normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(" ", "▁")]), None),
        (normalizers.Sequence([]), pre_tokenizers.Metaspace("▁", "never", split=False)),
        (normalizers.Prepend("▁"), pre_tokenizers.Split("b", "isolated")),
    ],
)
def test_the_name_of_llamas_class_removes_no_step_and_adds_none(folder, normalizer, split):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, split
    model = write(folder, "llama", {"tokenizer.json": tokenizer.to_str().encode()}, LLAMA)
    text = "ab \ufb01 ab"
    assert open_checkpoint(model).text.tokenizer.encode(text).ids == tokenizer.encode(text).ids


@pytest.mark.parametrize(("model_type", "files"), [("bert", "wordpiece"), ("gpt2", "gpt2")])
def test_vocabulary_files_may_be_saved_by_windows(folder, model_type, files):
    clean = open_checkpoint(write(folder, model_type, FILES[files](), {})).text.tokenizer.to_str()
    for name, content in FILES[files]().items():
        (folder / name).write_text(content.decode() + "\n\n", "utf-16", newline="\r\n")
    assert open_checkpoint(str(folder)).text.tokenizer.to_str() == clean


@pytest.mark.parametrize(
    ("model_type", "files", "file", "edit", "message"),
    [
        ("bert", "wordpiece", "vocab.txt", lambda b: b.replace(b"\n", b","), "one token a line"),
        ("bert", "wordpiece", "vocab.txt", lambda b: b"Title\n" + b, r"\[PAD\].* id 1.* say 0"),
        (
            "gpt2",
            "gpt2",
            "merges.txt",
            None,
            r"no tokenizer\.json, and no merges\.txt.*--tokenizer",
        ),
        ("gpt2", "gpt2", "merges.txt", lambda b: b + b"a zzz\n", "merges.txt, line 42: 'a zzz'"),
        ("bert", "wordpiece", "vocab.txt", lambda b: b + b" \n" * 300 + b"z", "has 345 lines"),
        ("gpt2", "gpt2", "merges.txt", lambda b: b"", "has no merges"),
        ("gpt2", "gpt2", "vocab.json", lambda b: b'{"a": "1"}', "each token to its id"),
        ("llama", "llama", "tokenizer.model", lambda b: b[:3000], "is damaged"),
        ("llama", "llama", "tokenizer.model", lambda b: b"", "is damaged"),
        ("llama", "llama", "tokenizer.model", lambda b: b + b, "is damaged"),
        ("llama", "llama", "tokenizer.model", lambda b: b"IQ== 0\nIg== 1\n", "not a SentencePiece"),
        (
            *("bert", "wordpiece", "tokenizer_config.json"),
            lambda b: b'{"tokenizer_class": "BertJapaneseTokenizer"}',
            "class BertJapaneseTokenizer is not one of",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_vocabulary_is_named(folder, model_type, files, file, edit, message):
    settings = {"added_tokens_decoder": {"0": {"content": "[PAD]"}}} if files == "wordpiece" else {}
    model, path = write(folder, model_type, FILES[files](), settings), folder / file
    path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "google-bert/bert-base-multilingual-cased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilgpt2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_vocabulary_files(folder, model):
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "tokenizer_config.json", "vocab.*", "merges.txt", "*.model"]
    snapshot = Path(snapshot_download(model, allow_patterns=patterns))
    write(
        folder, "", {p.name: p.read_bytes() for each in patterns for p in snapshot.glob(each)}, {}
    )
    assert assert_same_as_auto_tokenizer(str(folder))
