import copy
import dataclasses

import pytest
from openai.types.chat import ChatCompletionMessage

from tests.support.sentencepiece import sentencepiece_tokenizer
from tokenmill import ChatPrompt
from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.config.sections import ModelConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.defaults import with_chat_template
from tokenmill.frontend.text.encoding import PromptEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer

EVERY_FEATURE = """\
{{ bos_token }}{{ strftime_now('%Y') | length }}
{% if tools is not none %}
    {{ tools | tojson(indent=2) }} {{ tools[0] | tojson }}
{% endif %}
{% for document in documents or [] %}
    {% if loop.index > 1 %}{% break %}{% endif %}
    [{{ document.title }}]
{% endfor %}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'robot' %}{{ raise_exception('No robots here') }}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}{{ message.role }}: {{ message.content | trim }}{% endgeneration %}
    {% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}
    {% if 'tool_calls' in message %}
        calls {{ message.tool_calls | map(attribute='function.arguments') | list | tojson }}
    {% endif %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ seen.turns }} {{ mood | default('calm') }}:{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'c'"}}]
USER = {"role": "user", "content": "Wie geht's? 🦩\n"}
CHAT = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "content": "It is "},
]


def called(arguments, **message):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **message}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(tiny_model)


def ids_of(tokenizer, chat):
    return PromptEncoder(tokenizer, ModelConfig("m", len(tokenizer), 4096)).encode(chat).token_ids


def render(tokenizer, *messages, chat_template=EVERY_FEATURE, **options):
    return tokenizer.render_chat(ChatPrompt(messages, chat_template=chat_template, **options))


@pytest.mark.parametrize("template", [None, EVERY_FEATURE], ids=["own", "every feature"])
@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([USER], {}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"add_generation_prompt": False, "continue_final_message": True}),
        ([USER], {"tools": TOOLS, "documents": [{"title": "A"}, {"title": "B"}]}),
        ([USER, called({"z": 1, "a": "é"}, content=""), {"role": "tool", "content": "5"}], {}),
        ([USER, {"role": "assistant", "content": "A", "reasoning": "hm"}], {}),
    ],
)
def test_ids_equal_those_of_transformers(tokenizer, oracle, template, messages, options):
    options = {"add_generation_prompt": True, "chat_template": template, **options}
    expected = oracle.apply_chat_template(messages, return_dict=False, mood="wry", **options)
    chat = ChatPrompt(messages, chat_template_kwargs={"mood": "wry"}, **options)
    assert ids_of(tokenizer, chat) == expected
    assert tokenizer.apply_chat_template(messages, mood="wry", **options) == expected


def test_the_tokenizer_answers_as_that_of_transformers(tokenizer, oracle):
    text = "Long text takes another path. " * 50 + "<|im_end|>"
    ids = oracle.encode(text)
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == oracle.decode(ids)
    assert tokenizer.convert_ids_to_tokens(ids) == oracle.convert_ids_to_tokens(ids)
    assert tokenizer.convert_ids_to_tokens(500) == oracle.convert_ids_to_tokens(500)
    assert tokenizer(text).input_ids == ids
    assert tokenizer(["a b", "c"])["input_ids"] == oracle(["a b", "c"])["input_ids"]
    for name in [
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        "eos_token",
        "chat_template",
        "vocab_size",
    ]:
        assert getattr(tokenizer, name) == getattr(oracle, name)


def test_a_chat_and_a_text_each_get_one_bos():
    templates = {"default": "{{ bos_token }}{{ messages[0].content }}"}
    tokenizer = Tokenizer(TextAssets(sentencepiece_tokenizer(), {"bos_token": "<s>"}, templates))
    for prompt in (ChatPrompt([USER]), "ab"):
        ids = ids_of(tokenizer, prompt)
        assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"role": "tool", "content": [{"type": "text", "text": "a"}]}, {"content": "a"}),
        ({"role": "user", "content": [{"type": "text", "text": "a"}] * 2}, {"content": "a\na"}),
        ({"role": "developer", "content": "a"}, {"role": "system"}),
        (called('{"z": 1}', content=None), called({"z": 1}, content="")),
        (called(""), called({}, content="")),
    ],
)
def test_the_forms_that_clients_send_render_as_the_plain_ones(tokenizer, oracle, sent, meant):
    untouched = copy.deepcopy(sent)
    assert render(tokenizer, sent) == oracle.apply_chat_template(
        [sent | meant], chat_template=EVERY_FEATURE, add_generation_prompt=True, tokenize=False
    )
    assert sent == untouched


def test_a_reply_of_the_openai_client_can_be_sent_back(tokenizer):
    plain = {"role": "assistant", "content": "a"}
    assert render(tokenizer, ChatCompletionMessage(**plain)) == render(tokenizer, plain)
    assert render(tokenizer, plain | {"tool_calls": []}) == render(tokenizer, plain)


def test_a_template_that_knows_the_developer_role_gets_it(tokenizer):
    template = "{{ messages[0].role == 'developer' }}"
    assert render(tokenizer, {"role": "developer", "content": ""}, chat_template=template) == "True"


def test_the_template_is_chosen_by_request_then_operator_then_model(text_assets):
    assets = dataclasses.replace(
        text_assets, chat_templates={"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    )
    own, overridden = Tokenizer(assets), Tokenizer(with_chat_template(assets, "{{ 3 }}"))
    assert render(own, USER, chat_template=None) == "1"
    assert render(own, USER, chat_template=None, tools=TOOLS) == "2"
    assert render(overridden, USER, chat_template=None, tools=TOOLS) == "3"
    assert render(overridden, USER, chat_template="{{ 4 }}") == "4"
    assert render(own, USER, chat_template="tool_use") == "2"
    with pytest.raises(InvalidRequestError, match="no chat template"):
        render(Tokenizer(dataclasses.replace(assets, chat_templates={})), USER, chat_template=None)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        (["hello"], {}, "list of objects"),
        ([{"content": "a"}], {}, r"messages\[0\] needs a role"),
        ([{"role": "user"}], {}, "needs content"),
        ([{"role": "user", "content": 5}], {}, "string or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([{"role": "user", "content": "\ud83d"}], {}, "surrogate"),
        ([{"role": "user", "content": nested(5000)}], {}, "nested too deeply"),
        ([{"role": "robot", "content": "a"}], {}, "No robots here"),
        ([USER, called("{oops")], {}, r"messages\[1\].tool_calls\[0\] are not valid JSON"),
        ([USER], {"tools": [print]}, "tools must hold only JSON"),
        ([USER], {"continue_final_message": True}, "add_generation_prompt"),
        ([USER], {"chat_template": "{% if %}"}, "not valid Jinja"),
        ([USER], {"chat_template": "chat.jinja"}, "neither Jinja source nor"),
        ([USER], {"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(tokenizer, messages, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        render(tokenizer, *messages, **options)
