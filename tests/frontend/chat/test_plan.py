import itertools
import json
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import hf_hub_download

from tests.support.constraints import accepts, builder, checkpoint, encode, random_reply
from tests.support.replies import join_events
from tokenmill import LLM, SamplingParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.formats import tool_format
from tokenmill.frontend.chat.plan import NamedTool, ReplyFormat
from tokenmill.frontend.chat.traits import reads_variable
from tokenmill.frontend.types.structured import StructuredOutputsParams

SCHEMAS = {
    "get": {},
    "get.weather": {
        "type": "object",
        "properties": {
            "unit": {"enum": ["C", "1"]},
            "city": {"type": "string", "description": "Where"},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "when": {"anyOf": [{"$ref": "#/$defs/Day"}, {"type": "null"}]},
        },
        "required": ["city", "when"],
        "$defs": {"Day": {"type": "object", "properties": {"n": {"enum": [1, True]}}}},
    },
    "tree": {"type": "object", "properties": {"child": {"$ref": "#"}, "a b": {"type": "null"}}},
}
FORMATS = {
    "hermes": "",
    "qwen3_coder": "",
    "llama3_json": "",
    "granite": "",
    "pythonic": "",
    "lfm2": "",
    "phi4_mini_json": "",
    "mistral": "",
    "mistral new": "[ARGS]",
}
FAMILIES = ["gemma4", "deepseek_v3", "deepseek_v31", "kimi_k2", "glm45", "glm47", "minimax_m2"]
FAMILIES += ["olmo3", "nemotron_json"]
_QUICK = ["gemma4", "deepseek_v3", "kimi_k2", "glm47", "minimax_m2"]
WITH_AND_WITHOUT_MARKERS = [
    *itertools.product(FORMATS, [False, True]),
    *(
        pytest.param(name, markers, marks=() if markers and name in _QUICK else pytest.mark.slow)
        for name, markers in itertools.product(FAMILIES, [False, True])
    ),
]
FORMATS |= dict.fromkeys(FAMILIES, "")
END = "\n</parameter>"
VALUE_ENDS = {"gemma4": '<|"|>', "glm45": "</arg_value>", "glm47": "</arg_value>"}
WEATHER = ("get.weather", {"city": "Oslo", "when": None})
USER = {"role": "user", "content": "Weather in Oslo?"}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def tools(strict=False):
    return [tool(name, schema, strict=strict) for name, schema in SCHEMAS.items()]


def reply_format(name, markers=False, reasoning="none"):
    return ReplyFormat(
        checkpoint(FORMATS[name], markers),
        tool_call_parser=name.split()[0],
        reasoning_parser=reasoning,
    )


def written(name, calls):
    return (
        tool_format(name.split()[0], FORMATS[name])
        .write(calls)
        .replace("'Oslo'", '"Oslo"')
        .replace("None", "null")
    )


def parsed(plan, text, prompt=()):
    parser = plan.parser(prompt)
    return join_events(parser.feed(text, last=True)), parser.finish_reason("stop")


def check_calls(reply):
    for call in reply.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@pytest.mark.parametrize(("name", "markers"), WITH_AND_WITHOUT_MARKERS)
class TestEnforcement:
    def test_every_walk_through_the_grammar_parses_to_valid_calls(self, name, markers):
        cases = [
            ("required", True, "tool_calls", range(1, 99)),
            ("required", False, "tool_calls", [1]),
            (NamedTool("get.weather"), True, "stop", [1]),
        ]
        for choice, parallel, expected, counts in cases:
            plan = reply_format(name, markers).plan([USER], tools(), choice, parallel)
            for seed in range(3):
                constraint = builder(markers).build(plan.structured_outputs)
                text = random_reply(constraint, seed, markers, lure=VALUE_ENDS.get(name, END))
                reply, reason = parsed(plan, text)
                assert (reply.content, reason) == ("", expected), text
                assert len(reply.tool_calls) in counts
                assert expected != "stop" or reply.tool_calls[0].name == "get.weather"
                check_calls(reply)

    def test_the_grammar_takes_calls_as_the_model_learned_them(self, name, markers):
        plan = reply_format(name, markers).plan([USER], tools(), "required")
        assert accepts(plan.structured_outputs, written(name, [WEATHER, ("get", {})]), markers)
        assert not accepts(plan.structured_outputs, "Hello", markers)

    @pytest.mark.parametrize("thought", ["", "<think>\nhm\n</think>\n\n"])
    def test_strict_tools_allow_text_or_valid_calls(self, name, markers, thought):
        plan = reply_format(name, markers, "qwen3" if thought else "none").plan([USER], tools(True))
        for text in ("Hello <b>", '{"a": 1}', "[1]", ""):
            assert accepts(plan.structured_outputs, thought + text, markers)
            assert parsed(plan, thought + text)[0].content == text
        call = thought + written(name, [WEATHER])
        assert accepts(plan.structured_outputs, call, markers)
        assert json.loads(parsed(plan, call)[0].tool_calls[0].arguments) == WEATHER[1]
        for lead in ("", " ", "\n", "\n\n\n", "Hi ", "<|python_tag|>"):
            invalid = thought + lead + written(name, [("get.weather", {"when": 3})])
            if accepts(plan.structured_outputs, invalid, markers):
                assert not parsed(plan, invalid)[0].tool_calls

    def test_auto_can_be_held_to_one_call(self, name, markers):
        plan = reply_format(name, markers).plan([USER], tools(), "auto", False)
        call = written(name, [WEATHER])
        assert accepts(plan.structured_outputs, call, markers)
        assert json.loads(parsed(plan, call)[0].tool_calls[0].arguments) == WEATHER[1]
        assert not accepts(plan.structured_outputs, written(name, [("get", {})] * 2), markers)

    def test_with_a_response_format_the_reply_is_that_or_calls(self, name, markers):
        form = StructuredOutputsParams(json={"properties": {"name": {"type": "string"}}})
        plan = reply_format(name, markers).plan([USER], tools(True), response_format=form)
        answer = json.dumps({"name": "get", "x": "" if markers else "<tool_call>"})
        call = ("<|python_tag|>" if name == "llama3_json" else "") + written(name, [WEATHER])
        verdicts = [accepts(plan.structured_outputs, t, markers) for t in (answer, call, "Hello")]
        assert verdicts == [True, True, False]
        assert parsed(plan, answer)[0].content == answer
        assert parsed(plan, call)[1] == "tool_calls"


OSLO = json.dumps(WEATHER[1])
NAME_FIRST = f'{{"name": "get.weather", "arguments": {OSLO}}}'
NAME_LAST = f'{{"arguments": {OSLO}, "name": "get.weather"}}'
PYTHON = '[get.weather(city="Oslo", when=null)]'
FUNCTION = written("qwen3_coder", [WEATHER]).removeprefix("<tool_call>\n")


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", f"<tool_call>[{NAME_LAST}]"),
        ("granite", f"One moment.<|tool_call|>[{NAME_LAST}]"),
        ("granite", f"[{NAME_LAST}]"),
        ("granite", f"[{NAME_FIRST}]"),
        ("hermes", f"<tool_call>\n{NAME_LAST}\n</tool_call>"),
        ("llama3_json", f'{{"type": "function", "name": "get.weather", "parameters": {OSLO}}}'),
        ("pythonic", f"<|python_start|>{PYTHON}<|python_end|>"),
        ("lfm2", f"One moment.<|tool_call_start|>{PYTHON}<|tool_call_end|>"),
        ("qwen3_coder", f"One moment.\n\n{FUNCTION}"),
        ("qwen3_coder", FUNCTION.removesuffix("\n</tool_call>")),
        ("phi4_mini_json", f"One moment. functools[{NAME_FIRST}]"),
        ("phi4_mini_json", f"<|tool_call|>[{NAME_FIRST}]<|/tool_call|>"),
    ],
)
def test_a_grammar_takes_the_models_own_markers_and_key_order(name, text, markers):
    plan = reply_format(name, markers).plan
    free, strict, single = plan([], tools()), plan([], tools(True)), plan([], tools(), None, False)
    for each in (free, strict, single):
        reply, reason = parsed(each, text)
        [call] = reply.tool_calls
        assert (call.name, json.loads(call.arguments), reason) == (*WEATHER, "tool_calls")
        assert reply.content == ("One moment." if text.startswith("One") else "")
    for each in (strict, single):
        assert accepts(each.structured_outputs, text, markers)
        assert not accepts(each.structured_outputs, text.replace("city", "town"), markers)
        assert not accepts(each.structured_outputs, text.replace("get.weather", "get"), markers)


@pytest.mark.parametrize(("count", "size"), [(83, 1), (2, 123), (128, 10)])
def test_arguments_come_first_only_where_the_parser_has_room_for_all_tools(count, size):
    schemas = (
        {"properties": {f"p{j}" if not j else f"p{i}_{j}": {} for j in range(size)}}
        for i in range(count)
    )
    offered = [tool(f"t{i}", schema, strict=True) for i, schema in enumerate(schemas)]
    grammar = reply_format("granite").plan([], offered).structured_outputs
    arguments = '"arguments": {"p0": [{"a": 1}]}'
    assert accepts(grammar, f'<tool_call>[{{"name": "t1", {arguments}}}]')
    assert accepts(grammar, f'<tool_call>[{{{arguments}, "name": "t1"}}]') == (count < 128)


@pytest.mark.parametrize("name", FORMATS)
def test_enforced_numbers_pass_unread(name):
    offered = [tool("f", {"properties": {"x": {"type": "number"}}})]
    plan = reply_format(name).plan([USER], offered, "required")
    text = written(name, [("f", {"x": 7})]).replace("7", "1e999")
    assert accepts(plan.structured_outputs, text)
    assert parsed(plan, text)[0].tool_calls[0].arguments == '{"x": 1e999}'


def test_nothing_is_enforced_unless_something_is_promised():
    hermes = reply_format("hermes")
    assert hermes.plan([USER], tools()).structured_outputs is None
    plan = hermes.plan([USER], tools(True), "none")
    assert (plan.structured_outputs, plan.messages) == (None, [USER])
    assert parsed(plan, written("hermes", [WEATHER]))[1] == "stop"


def test_only_promised_schemas_must_be_enforceable():
    schema = {"properties": {"a": {"type": "string", "pattern": r"(.)\1", "maxLength": 2}}}
    hermes = reply_format("hermes")
    assert builder().build(
        hermes.plan([USER], [tool("f", schema), *tools(True)]).structured_outputs
    )
    form = hermes.plan([USER], [tool("f", schema), *tools(True)], "required").structured_outputs
    assert accepts(form, written("hermes", [("f", {"a": "xy"})]))
    assert not accepts(form, written("hermes", [("f", {"a": "xxx"})]))
    with pytest.raises(InvalidRequestError, match="tools cannot be enforced: the pattern"):
        hermes.plan([USER], [tool("f", schema, strict=True)], "required")


@pytest.mark.parametrize("name", FORMATS)
def test_a_set_stays_unique_in_every_format(name):
    numbers = {"type": "array", "items": {"type": "integer"}}
    properties = {"set": {**numbers, "uniqueItems": True}, "arguments": {"type": "object"}}
    offered = [tool("f", {"properties": {**properties, "list": numbers}})]
    form = reply_format(name).plan([USER], offered, "required").structured_outputs
    assert accepts(form, written(name, [("f", {"set": [2, 1], "list": [1, 1]})]))
    assert not accepts(form, written(name, [("f", {"set": [1, 1]})]))


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "granite", "mistral"])
def test_a_set_does_not_bind_the_list_of_another_tool(name):
    offered = [
        tool(each, {"properties": {"a": {"type": "array", "uniqueItems": each == "f"}}})
        for each in "fg"
    ]
    form = reply_format(name).plan([USER], offered, "required").structured_outputs
    assert accepts(form, written(name, [("f", {"a": [1]}), ("g", {"a": [1, 1]})]))
    assert not accepts(form, written(name, [("g", {"a": [1]}), ("f", {"a": [1, 1]})]))


def test_special_markers_are_named_for_the_detokenizer():
    plan = reply_format("mistral new", markers=True, reasoning="qwen3").plan([USER], tools())
    assert plan.marker_token_ids == set(encode("[TOOL_CALLS][CALL_ID][ARGS]", True))
    assert not reply_format("mistral", markers=True).plan([USER]).marker_token_ids


@pytest.mark.parametrize(
    ("offered", "choice", "param", "cause"),
    [
        ([], "required", "tool_choice", "needs tools"),
        ([tool("f")], NamedTool("g"), "tool_choice", "'g'"),
        ([tool("f"), tool("f", {"properties": {"a": {}}})], "auto", "tools", "named 'f' too"),
        ([tool('a"b')], "auto", "tools", "name"),
        ([tool("f", {"type": "array"})], "auto", "tools", "object"),
        ([{"type": "web_search"}], "auto", "tools", "'function'"),
    ],
)
def test_refusals(offered, choice, param, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        reply_format("hermes").plan([USER], offered, choice)
    assert refusal.value.param == param


def test_a_template_with_an_unknown_format_can_still_be_forced():
    unknown = ReplyFormat(checkpoint("{{ tools }} <call>"))
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        unknown.plan([USER], tools())
    assert unknown.plan([USER], tools(), "required").tools == tools()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (r"""{{ "<tool_call>\n{\"name\": n, \"arguments\": a}" }}""", "Hermes"),
        (
            "{{ '<tool_call>\n<function=' + n + '>\n<parameter=' }} {\"name\": \"arguments\": ",
            "QwenXml",
        ),
        ('<|start_header_id|> {"name": n, "parameters": p}', "Llama3"),
        ('<|start_header_id|> [func_name1(a=1)] "parameters": ', "Pythonic"),
        ("[TOOL_CALLS][", "MistralList"),
        ("List of tools: <|tool_list_start|>[", "Lfm2"),
        ('{{ "List of tools: [" }}', "Lfm2"),
        ("{{ '<|tool|>' + message['tools'] + '<|/tool|>' }}", "Phi4Mini"),
        ('functools[{"name": n, "arguments": a}]', "Phi4Mini"),
        ("[TOOL_CALLS] [ARGS]", "Mistral"),
        ("[SYSTEM_PROMPT]", "MistralList"),
        ('[SYSTEM_PROMPT]<tool_call>{"name": n, "arguments": a}', "Hermes"),
        ("<tool_call>name\n<arg_key>k</arg_key>\n<arg_value>", "Glm45"),
        ("<tool_call>name<arg_key>k</arg_key><arg_value>", "Glm47"),
        ("<tool_call>name<arg_key>", "NoneType"),
        ("<|user|><|end|>", "NoneType"),
        ("<|start_header_id|>", "NoneType"),
    ],
)
def test_detection(template, expected):
    assert type(tool_format(None, template)).__name__ == expected


def test_only_the_variable_counts_as_knowing_tools():
    assert reads_variable("{% if tools %}{% generation %}", "tools")
    assert not reads_variable(
        "Use tools. {# tools #} {{ m.tools + m['tools'] + 'tools' }}", "tools"
    )


def history(*ids):
    calls = [{"id": i, "function": {"name": "get", "arguments": '{"a": "é"}'}} for i in ids]
    results = [{"role": "tool", "tool_call_id": i, "content": [{"text": i}]} for i in ids]
    return [USER, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


def test_a_template_without_tools_gets_everything_as_text():
    system = {"role": "system", "content": "Be brief."}
    plan = ReplyFormat(checkpoint()).plan([system, *history("x", "y")], tools())
    first, user, assistant, results = plan.messages
    assert plan.tools is None
    assert first["content"].startswith("Be brief.")
    assert json.dumps(SCHEMAS["get.weather"]) in first["content"]
    assert user == USER
    call = '<tool_call>\n{"name": "get", "arguments": {"a": "é"}}\n</tool_call>'
    assert assistant == {"role": "assistant", "content": f"{call}\n{call}"}
    assert results == {
        "role": "user",
        "content": "<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>",
    }


def test_history_is_fitted_to_what_templates_insist_on():
    template = checkpoint("{{ tools }} {{ m.tool_calls }}")
    mistral = ReplyFormat(template, tool_call_parser="mistral")
    _, assistant, *results = mistral.plan(history("call_1", "abcDEF123"), tools()).messages
    ids = [call["id"] for call in assistant["tool_calls"]]
    assert ids == [result["tool_call_id"] for result in results]
    assert (len(ids[0]), ids[1]) == (9, "abcDEF123")
    llama = ReplyFormat(template, tool_call_parser="llama3_json")
    assert llama.plan(history("x"), tools()).messages == history("x")
    assert "tool_calls" not in llama.plan(history("x", "y"), tools()).messages[1]


def test_granites_own_template_shows_tools_but_not_earlier_calls():
    path = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer_config.json")
    template = json.loads(Path(path).read_bytes())["chat_template"]
    plan = ReplyFormat(checkpoint(template)).plan(history("x"), tools())
    assert (plan.tools, plan.messages[0]) == (tools(), USER)
    assert plan.messages[1]["content"] == '<|tool_call|>[{"name": "get", "arguments": {"a": "é"}}]'


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, kv_cache_memory_bytes=2**22) as llm:
        yield llm


def chat(llm, plan, **settings):
    params = SamplingParams(structured_outputs=plan.structured_outputs, seed=0, **settings)
    return llm.chat(plan.messages, params, tools=plan.tools, use_tqdm=False)[0].outputs[0]


def test_a_random_model_makes_a_valid_call(llm):
    plan = ReplyFormat(checkpoint()).plan([USER], tools(), NamedTool("get.weather"))
    output = chat(llm, plan, max_tokens=200, logit_bias={encode('"')[0]: 12})
    reply, reason = parsed(plan, output.text)
    assert (output.finish_reason, reason, len(reply.tool_calls)) == ("stop", "stop", 1)
    check_calls(reply)


def test_stop_strings_still_end_the_text_beside_strict_tools(llm):
    plan = ReplyFormat(checkpoint()).plan([USER], tools(True))
    output = chat(llm, plan, max_tokens=50, stop="e")
    assert (output.finish_reason, output.stop_reason) == ("stop", "e")
