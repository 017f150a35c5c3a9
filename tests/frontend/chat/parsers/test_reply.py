"""The parser against replies as each model's chat template renders them."""

import functools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.constraints import checkpoint, deepseek, encode
from tests.support.replies import join_events
from tokenmill.frontend.chat.parsers import scanner
from tokenmill.frontend.chat.parsers.events import Arguments, CallStart, Content, Reasoning
from tokenmill.frontend.chat.parsers.formats import tool_format
from tokenmill.frontend.chat.plan import NamedTool, ReplyFormat

TYPES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "hot": {"type": "boolean"},
    "tags": {"type": "array"},
    "zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]},
}
SCHEMA = {"properties": TYPES, "$defs": {"Zip": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
FORMATS = ["hermes", "qwen3_coder", "llama3_json", "mistral", "granite", "pythonic"]
FORMATS += ["lfm2", "phi4_mini_json", "gemma4", "deepseek_v3", "kimi_k2", "glm45", "minimax_m2"]
FORMATS += ["olmo3", "nemotron_json"]

ARGS = '{"city": "北京 \\"}\\\\", "days": 2}'
WEATHER = ("weather", {"city": '北京 "}\\', "days": 2})
NOW = ("now", {})
CALL = f'{{"name": "weather", "arguments": {ARGS}}}'
BARE = '{"name": "now", "arguments": {}}'


def xml(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@functools.cache
def plan(name, reasoning, tools):
    reply_format = ReplyFormat(checkpoint(), tool_call_parser=name, reasoning_parser=reasoning)
    return reply_format.plan([], TOOLS if tools else None)


def parse(name, pieces, prompt="", reasoning="none", tools=True):
    parser = plan(name, reasoning, tools).parser(encode(prompt) if prompt else [])
    events = [event for piece in pieces for event in parser.feed(piece)]
    events += parser.feed("", last=True)
    starts = [event for event in events if isinstance(event, CallStart)]
    assert [start.index for start in starts] == list(range(len({start.id for start in starts})))
    assert all(event.text for event in events if not isinstance(event, CallStart))
    reply = join_events(events)
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.reasoning, reply.content, calls, parser.finish_reason("stop")


def parse_at_every_cut(name, text, **options):
    whole = parse(name, [text], **options)
    assert parse(name, list(text), **options) == whole
    for cut in range(len(text)):
        assert parse(name, [text[:cut], text[cut:]], **options) == whole
    return whole


CITY = WEATHER[1]["city"]
GEMMA = f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:2}}<tool_call|>'
GLM = (
    f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>"
)
MINIMAX = (
    f'<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">{CITY}</parameter>\n'
    '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n'
    "</minimax:tool_call>"
)
V3 = deepseek(
    f"<|tool calls begin|><|tool call begin|>function<|tool sep|>weather\n```json\n{ARGS}\n```"
    "<|tool call end|>\n<|tool call begin|>function<|tool sep|>now\n```json\n{}\n```"
    "<|tool call end|><|tool calls end|>"
)
V31 = deepseek(
    f"<|tool calls begin|><|tool call begin|>weather<|tool sep|>{ARGS}<|tool call end|>"
    "<|tool call begin|>now<|tool sep|>{}<|tool call end|><|tool calls end|>"
)
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{ARGS}<|tool_call_end|><|tool_call_begin|>functions.now:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
)
OLMO = f"<function_calls>weather(city={json.dumps(CITY, ensure_ascii=False)}, days=2)\nnow()"
AS_PUBLISHED = {
    "gemma4": GEMMA + "<|tool_call>call:now{}<tool_call|>",
    "glm45": GLM,
    "glm47": GLM.replace("\n", ""),
    "minimax_m2": MINIMAX,
    "deepseek_v3": V3,
    "deepseek_v31": V31,
    "kimi_k2": KIMI,
    "olmo3": OLMO + "</function_calls>",
    "nemotron_json": f"<TOOLCALL>[{CALL}, {BARE}]</TOOLCALL>",
}
REPLIES = [
    *((name, f"Ok.\n{text}", "Ok.", 2) for name, text in AS_PUBLISHED.items()),
    ("gemma4", f"<|tool_call>call:weather {ARGS}<tool_call|>Done.", "Done.", 1),
    ("gemma4", GEMMA.replace("city:", ' <|"|>city<|"|> : ').replace("2}", "2, }"), "", 1),
    ("glm45", AS_PUBLISHED["glm47"], "", 2),
    ("minimax_m2", MINIMAX.replace("2</parameter>", "2"), "", 2),
    ("deepseek_v3", V31, "", 2),
    ("kimi_k2", KIMI.replace("|>", "|> ").replace("functions.", ""), "", 2),
    ("olmo3", OLMO, "", 2),
    ("hermes", f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{BARE}\n</tool_call>", "", 2),
    ("hermes", f"A <b>.\n<tool_call>\n{CALL}\n</tool_call>\nDone.\n", "A <b>.\n\nDone.", 1),
    ("hermes", f'<tool_call>{{"arguments": {ARGS}, "name": "weather"}}</tool_call>', "", 1),
    ("hermes", f'<tool_call>{{"name":"weather","arguments":{json.dumps(ARGS)}}}', "", 1),
    ("hermes", f'<tool_call>[{CALL}, {{"name": "now"}}]</tool_call>', "", 2),
    ("hermes", f"<tool_call><tool_call>{CALL[:-1]}</tool_call>", "<tool_call>", 1),
    ("qwen3_coder", "Ok.\n\n" + xml("weather", **WEATHER[1]) + "\n" + xml("now"), "Ok.", 2),
    ("qwen3_coder", xml("weather", **WEATHER[1]).replace("</parameter>\n", ""), "", 1),
    ("qwen3_coder", "Ok.\n" + xml("weather", **WEATHER[1]).replace("<tool_call>", ""), "Ok.", 1),
    ("granite", f"<tool_call>[{CALL}]</tool_call>\n<tool_call>\n{BARE}\n</tool_call>", "", 2),
    ("phi4_mini_json", f"Ok. functools[{CALL}, {BARE}]", "Ok.", 2),
    ("phi4_mini_json", f"<|tool_call|>[{CALL}]<|/tool_call|>", "", 1),
    ("lfm2", f"<|tool_call_start|>[weather(**{ARGS}), now()]<|tool_call_end|>Ok.", "Ok.", 2),
    ("llama3_json", CALL.replace("arguments", "parameters"), "", 1),
    ("llama3_json", f'<|python_tag|>{{"type": "function", {CALL[1:]}; {BARE}', "", 2),
    ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcDEF123"}}, {BARE}]', "", 2),
    ("mistral", f"Ok[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]now[ARGS]{{}}", "Ok", 2),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{ARGS}", "", 1),
    ("granite", f"<|tool_call|>[{CALL}, {BARE}]", "", 2),
    ("granite", f"<tool_call>[{CALL}]", "", 1),
    ("granite", f" [\n  {CALL}\n]", "", 1),
    ("pythonic", """[weather(city='北京 "}\\\\', days=2), now()]""", "", 2),
    (
        "pythonic",
        """<|python_start|>[weather(city = '''北京 "}\\\\''', days=2,),]<|python_end|>""",
        "",
        1,
    ),
    ("pythonic", f"[weather(**{ARGS}), now(x)]", ", now(x)]", 1),
]


@pytest.mark.parametrize(("name", "text", "content", "count"), REPLIES)
def test_calls_at_every_cut(name, text, content, count):
    _, found, calls, reason = parse_at_every_cut(name, text)
    assert (found, reason) == (content, "tool_calls")
    assert [(tool, json.loads(arguments)) for tool, arguments in calls] == [WEATHER, NOW][:count]
    assert count == 1 or calls[1][1] == "{}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and </tool_call> around it. <tool_"),
        ("hermes", ' <tool_call>{"name": "other", "arguments": {}}</tool_call>\n'),
        ("hermes", '<tool_call>{"name": "now", "arguments": 3}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {"a": NaN}, "name": "now"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "no'),
        ("hermes", BARE),
        ("qwen3_coder", xml("other", a=1)),
        ("qwen3_coder", "<tool_call><function=now> is how it starts"),
        ("qwen3_coder", "Write <function=now> or <function=other>\n</function>"),
        ("phi4_mini_json", "import functools\nfunctools[0]"),
        ("llama3_json", '{"name": "now", "age": 3}'),
        ("llama3_json", f"For example {BARE}"),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]now is the time"),
        ("granite", "[1, 2]"),
        ("gemma4", GEMMA.replace("weather", "other")),
        ("glm45", "<tool_call>now is the time</tool_call>"),
        ("minimax_m2", MINIMAX.replace("weather", "other")),
        ("deepseek_v3", V3.replace("weather", "other")),
        ("kimi_k2", KIMI.replace("weather", "other")),
        ("olmo3", "<function_calls></function_calls>"),
        ("pythonic", "[now](a link)"),
        ("pythonic", "[weather(city=__import__('os'))]"),
        ("pythonic", "[weather(days=1e999)]"),
        ("pythonic", "[weather('Oslo')]"),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(name, text):
    assert parse_at_every_cut(name, text) == ("", text, [], "stop")


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "mistral", "granite"])
def test_raw_line_breaks_and_tabs_in_a_string_become_valid_json(name):
    city = 'a\n\tb "\\'
    text = tool_format(name, "").write([("weather", {"city": city, "days": 1})])
    text = text.replace("\\n\\t", "\n\t").replace(', "days"', ',\n"days"')
    [(_, arguments)] = parse_at_every_cut(name, text)[2]
    assert json.loads(arguments) == {"city": city, "days": 1}


@pytest.mark.parametrize("name", AS_PUBLISHED)
def test_calls_are_written_as_the_published_templates_write_them(name):
    assert tool_format(name, "").write([WEATHER, NOW]) == AS_PUBLISHED[name]


def test_gemmas_values():
    text = 'tags:[1.5,None,true,Oslo,{a b:[],<|"|>:<|"|>:<|"|>"<|"|>}]'
    [(_, arguments)] = parse_at_every_cut("gemma4", f"<|tool_call>call:weather{{{text}}}")[2]
    assert json.loads(arguments) == {"tags": [1.5, None, True, "Oslo", {"a b": [], ":": '"'}]}
    assert parse("gemma4", ["<|tool_call>call:weather{tags:" + "[" * 5000])[3] == "length"


@pytest.mark.parametrize(
    ("name", "prompt", "text", "reasoning", "content"),
    [
        ("gemma4", "", "<|channel>thought\nhm<channel|>Yes", "hm", "Yes"),
        ("gemma4", "", "<|channel>thought\n<channel|>Yes", "", "Yes"),
        ("gemma4", "", "<|channel>thought", "", ""),
        ("gemma4", "<|channel>thought\n", "hm<channel|>Yes", "hm", "Yes"),
        (
            "minimax_m2_append_think",
            "<think>\n",
            "hm</think>\n\nYes",
            "",
            "<think>hm</think>\n\nYes",
        ),
    ],
)
def test_other_reasoning_formats(name, prompt, text, reasoning, content):
    found = parse_at_every_cut("hermes", text, prompt=prompt, reasoning=name)
    assert found == (reasoning, content, [], "stop")


def test_xml_values_take_the_types_of_the_schema():
    def typed(**values):
        return json.loads(parse_at_every_cut("qwen3_coder", xml("weather", **values))[2][0][1])

    assert typed(city=123, days=3, hot=True, tags="['a', null]", zip=90210, new=1.5) == {
        "city": "123",
        "days": 3,
        "hot": True,
        "tags": ["a", None],
        "zip": "90210",
        "new": 1.5,
    }
    assert typed(city="", days="two", zip=None) == {"city": "", "days": "two", "zip": None}
    assert typed(city="\n  <b>\n") == {"city": "\n  <b>\n"}


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_cut_inside_a_call_does_not_claim_one(name):
    text = tool_format(name, "").write([WEATHER])
    _, content, calls, reason = parse_at_every_cut(name, text[: text.index("京")])
    is_python = name in ("pythonic", "lfm2", "olmo3")
    assert reason == ("stop" if is_python else "length")
    assert content.endswith("北") if is_python else calls == [("weather", '{"city": "北')]


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = ReplyFormat(checkpoint()).plan([], TOOLS).parser([])
    assert parser.feed("Hi <") == [Content("Hi")]
    assert parser.feed("3") == [Content(" <3")]
    start, piece = parser.feed('<tool_call>{"name": "weather", "arguments": {"ci')
    assert (start.name, piece) == ("weather", Arguments(0, '{"ci'))


def test_finish_reasons():
    for choice, expected in [("required", "tool_calls"), (NamedTool("now"), "stop")]:
        parser = ReplyFormat(checkpoint()).plan([], TOOLS, choice).parser([])
        parser.feed(f"<tool_call>\n{BARE}\n</tool_call>", last=True)
        assert [parser.finish_reason(r) for r in ("stop", "length")] == [expected, "length"]


def test_mistral_ids_suit_its_templates():
    parser = ReplyFormat(checkpoint(), tool_call_parser="mistral").plan([], TOOLS).parser([])
    assert re.fullmatch("[A-Za-z0-9]{9}", parser.feed("[TOOL_CALLS]now[ARGS]{}")[0].id)


@pytest.mark.parametrize("tools", [True, False])
@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "<think>\nhm </th\n</think>\n\nIt is </think>.", "\nhm </th\n", "It is </think>."),
        ("", "\n<think>cut sh", "cut sh", ""),
        ("", " <thin", "", " <thin"),
        ("", "No <think> here</think>", "", "No <think> here</think>"),
        ("<think>\n", " hm</think>  yes", " hm", "  yes"),
        ("<think>\n", "<think>hm</think>yes", "hm", "yes"),
        ("<think>\n", f"<tool_call>{BARE}</think>no", f"<tool_call>{BARE}", "no"),
        ("<think>\n\n</think>\n\n", "<think>", "", "<think>"),
        ("<|im_start|>user\n<think><|im_end|>", "yes", "", "yes"),
    ],
)
def test_reasoning_at_every_cut(tools, prompt, text, reasoning, content):
    found = parse_at_every_cut("hermes", text, prompt=prompt, reasoning="qwen3", tools=tools)
    assert found == (reasoning, content, [], "stop")


@pytest.mark.parametrize("name", sorted({*FORMATS} - {"llama3_json", "pythonic"}))
def test_a_call_in_reasoning_that_is_never_closed_is_a_call(name):
    call, opener = tool_format(name, "").write([WEATHER]), tool_format(name, "").openers[0]
    thought = f"Use {opener} here. "
    found = parse_at_every_cut(name, f"<think>{thought}{call}", reasoning="qwen3")
    assert (*found[:2], found[3]) == (thought, "", "tool_calls")
    assert [(tool, json.loads(arguments)) for tool, arguments in found[2]] == [WEATHER]

    closed = parse_at_every_cut(name, f"<think>{call}</think>No.", reasoning="qwen3")
    assert closed == (call, "No.", [], "stop")
    other = call.replace("weather", "other")
    assert parse_at_every_cut(name, f"<think>{other}", reasoning="qwen3") == (other, "", [], "stop")


def test_a_draft_of_a_call_waits_and_is_no_call_if_the_reasoning_is_cut():
    parser, call = plan("hermes", "qwen3", True).parser([]), f"<tool_call>{BARE}</tool_call>"
    assert parser.feed(f"<think>In <tool_call> tags: {call}") == [
        Reasoning("In <tool_call> tags: ")
    ]
    assert parser.feed("", last=True, cut=True) == [Reasoning(call)]


@pytest.mark.parametrize("tools", [True, False])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>hm</think><response>It is <b>.</response>", "hm", "It is <b>."),
        ("<think>hm</think>\n<response>cut </resp", "hm", "cut </resp"),
        ("<think>hm</think>No tags</response>", "hm", "No tags</response>"),
        ("<response>XML</response>", "", "<response>XML</response>"),
    ],
)
def test_the_tags_around_granites_answer_are_dropped(tools, text, reasoning, content):
    found = parse_at_every_cut("granite", text, reasoning="granite33", tools=tools)
    assert found == (reasoning, content, [], "stop")


@pytest.mark.parametrize("named", [None, "granite"])
@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("<think></think> <response></response>", "<think>hm</think><response>Yes</response>"),
        ("Here is my thought process:", "Here is my thought process:hmHere is my response:\nYes"),
    ],
)
def test_granites_template_tells_which_markers_it_has(named, template, text):
    parser = ReplyFormat(checkpoint(template), reasoning_parser=named).plan([]).parser([])
    assert parser.feed(text, last=True) == [Reasoning("hm"), Content("Yes")]


TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from("\"'\\{}[]()<>\n "), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"city": TEXT, "days": st.integers(), "tags": st.lists(VALUES, max_size=2)}
)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.just("weather"), ARGUMENTS), min_size=1, max_size=2))
def test_any_calls_survive_any_cut(name, calls):
    text = "<think>hm</think>\n\n" + tool_format(name, "").write(calls)
    reasoning, content, found, _ = parse_at_every_cut(name, text, reasoning="qwen3")
    assert (reasoning, content) == ("hm", "")
    assert [(tool, json.loads(arguments)) for tool, arguments in found] == calls


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.data())
def test_damaged_replies_parse_alike_however_cut_and_lose_no_text(name, data):
    text = data.draw(st.sampled_from([reply[1] for reply in REPLIES if reply[0] == name]))
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(TEXT) + text[start + data.draw(st.integers(0, 30)) :]
    whole = parse(name, [text])
    assert parse(name, list(text)) == whole
    assert whole[2] or whole[1] == text


@pytest.mark.parametrize(
    ("name", "head", "filler"),
    [
        ("hermes", "", " "),
        ("hermes", "", "<tool_call>{"),
        ("hermes", '<tool_call>{"arguments": {"a": "', "x"),
        ("qwen3_coder", "<tool_call><function=weather><parameter=tags>", "\n</"),
        ("pythonic", "[weather(tags=", "["),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>', '<|"'),
    ],
)
def test_no_text_waits_to_be_scanned_again(monkeypatch, name, head, filler):
    """That is what keeps the time linear."""
    sizes, feed = [], scanner.Scanner.feed

    def measured(self, text, *, last):
        feed(self, text, last=last)
        sizes.append(len(self._text))

    monkeypatch.setattr(scanner.Scanner, "feed", measured)
    parse(name, [*head, *filler * 500])
    assert max(sizes) < 20
