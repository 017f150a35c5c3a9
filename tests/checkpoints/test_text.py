import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.support.small_models import AWKWARD_TEXTS, small_tokenizer, write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.checkpoints.text import find_eos_ids

TEXTS = [*AWKWARD_TEXTS, "<s>a <|im_end|> b</s> c", "x <new> y<tool>z <|pad|>"]


def token(content, **flags):
    defaults = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": content, "special": True, **defaults, **flags}


def assert_same_as_transformers(model):
    # AutoTokenizer may rebuild a pipeline from the class name: it drops SmolLM2's digit splitting.
    from transformers import PreTrainedTokenizerFast

    expected, text = PreTrainedTokenizerFast.from_pretrained(model), open_checkpoint(model).text
    for sample in TEXTS:
        ids = expected.encode(sample)
        assert text.tokenizer.encode(sample).ids == ids
        for skip in (False, True):
            assert text.tokenizer.decode(ids, skip) == expected.decode(ids, skip)
    assert text.special_tokens == expected.special_tokens_map
    templates = expected.chat_template or {}
    assert text.chat_templates == ({"default": templates} if type(templates) is str else templates)


def test_a_real_tokenizer(tiny_model):
    assert_same_as_transformers(tiny_model)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config.json": {"add_bos_token": False, "add_eos_token": True}},
        {"tokenizer_config.json": {"split_special_tokens": True}},
        {"tokenizer_config.json": {"pad_token": "<|pad|>", "eos_token": "<new>"}},
        {"tokenizer_config.json": {"pad_token": {"__type": "AddedToken", **token("<|pad|>")}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<tool>", "<new>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"tool_token": "<tool>"}}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    "301": token("<tool>", special=False),
                    "300": token("<new>", lstrip=True),
                    "3": token("<|im_end|>", rstrip=True),
                }
            },
            "special_tokens_map.json": {"eos_token": "<|im_end|>"},
        },
        {"special_tokens_map.json": {"eos_token": "<|im_end|>"}},
        {"added_tokens.json": {"<tool>": 301, "<new>": 300}},
        {"tokenizer_config.json": {"chat_template": "one"}},
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "default", "template": "one"},
                    {"name": "tool_use", "template": "two"},
                ]
            }
        },
        {
            "tokenizer_config.json": {"chat_template": "stale"},
            "chat_template.jinja": "one\n",
            "additional_chat_templates/tool_use.jinja": "two",
        },
    ],
)
def test_settings_act_as_in_transformers(folder, files):
    tokenizer = Tokenizer.from_str(small_tokenizer())
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64, pad_token="<unk>")
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "pad_token": "<unk>"}
    settings |= {"eos_token": "</s>"} | files.get("tokenizer_config.json", {})
    for name, content in (files | {"tokenizer_config.json": settings}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            write_json(folder / name, content)
    assert_same_as_transformers(str(folder))


@pytest.mark.parametrize(
    "settings",
    [
        {"do_lower_case": False},
        {"do_lower_case": True, "strip_accents": False},
        {"tokenize_chinese_chars": False},
    ],
    ids=str,
)
def test_berts_settings_win_over_its_tokenizer_file(folder, settings):
    from transformers import AutoTokenizer, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Café", "café", "cafe", "世界", *"世界"]
    BertTokenizer({word: id for id, word in enumerate(words)}).save_pretrained(folder)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"} | settings)
    ours = open_checkpoint(str(folder)).text.tokenizer
    assert ours.encode("Café 世界").ids == AutoTokenizer.from_pretrained(folder).encode("Café 世界")


def test_config_ids_stand_in_for_unnamed_tokens(folder):
    (folder / "tokenizer_config.json").unlink()
    special_tokens = open_checkpoint(str(folder)).text.special_tokens
    assert special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_a_processor_template_is_the_last_resort(folder):
    write_json(folder / "chat_template.json", {"chat_template": "one"})
    assert open_checkpoint(str(folder)).text.chat_templates == {"default": "one"}


@pytest.mark.parametrize("markers", [("<|return|>", "<|call|>"), ("<turn|>", "<|tool_response>")])
def test_the_token_that_ends_a_call_ends_a_reply_though_no_config_lists_it(markers):
    tokenizer = Tokenizer.from_str(small_tokenizer())
    tokenizer.add_special_tokens(list(markers))
    text = TextAssets(tokenizer, {}, {})
    assert find_eos_ids("m", {}, {"eos_token_id": 300}, text) == {300, 301}
    assert find_eos_ids("m", {}, {"eos_token_id": 2}, text) == {2}
