import json

import jsonschema
import pytest

from tests.support.server import running_server
from tests.support.tools import CHAT_TOOLS, WEATHER, WEATHER_SCHEMA, call_text

PATH = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Weather in Oslo?"}]
NAMED = {"type": "function", "function": {"name": "weather"}}


def choice_of(server, **body):
    return server.post(PATH, **{"messages": ASK, "tools": CHAT_TOOLS, **body})["choices"][0]


def calls_of(choice):
    calls = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


def test_a_whole_round_trip_through_the_openai_client(client, server):
    body = {"model": "tiny", "tools": CHAT_TOOLS}
    with server.saying(call_text("weather", city="Oslo", days=2)):
        [first] = client.chat.completions.create(messages=ASK, **body).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain, 4 degrees"}
    with server.saying("It will rain."):
        second = client.chat.completions.create(
            messages=[*ASK, first.message, result], **body, extra_body={"return_token_ids": True}
        )
    assert second.choices[0].message.content == "It will rain."
    assert second.choices[0].finish_reason == "stop"
    prompt = server.llm.tokenizer.decode(second.prompt_token_ids)
    assert all(text in prompt for text in ("The forecast.", '"days": 2', "Rain, 4 degrees"))
    assert "None" not in prompt


@pytest.mark.parametrize("by_character", [False, True])
def test_two_streamed_calls_join_to_the_whole_ones(server, by_character):
    text = "Let me see.\n" + call_text("weather", city="東京", days=1) + "\n" + call_text("clock")
    with server.saying(text, by_character=by_character):
        whole = choice_of(server)
        chunks = [c["choices"][0] for c in server.events(PATH, messages=ASK, tools=CHAT_TOOLS)]
    assert calls_of(whole) == [("weather", {"city": "東京", "days": 1}), ("clock", {})]
    assert whole["message"]["tool_calls"][1]["function"]["arguments"] == "{}"
    assert "".join(c["delta"].get("content", "") for c in chunks) == "Let me see."
    assert whole["message"]["content"] == "Let me see."
    assert chunks[-1]["finish_reason"] == whole["finish_reason"] == "tool_calls"

    pieces = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])]
    assert len({piece["id"] for piece in pieces if "id" in piece}) == 2
    for index, call in enumerate(whole["message"]["tool_calls"]):
        first, *rest = (piece for piece in pieces if piece["index"] == index)
        assert first["function"] == {"name": call["function"]["name"], "arguments": ""}
        assert all("id" not in piece and "name" not in piece["function"] for piece in rest)
        assert "".join(p["function"]["arguments"] for p in rest) == call["function"]["arguments"]


def test_the_clients_stream_helper_parses_a_strict_call(client):
    tool = {"type": "function", "function": WEATHER | {"strict": True}}
    with client.chat.completions.stream(
        model="tiny", messages=ASK, tools=[tool], tool_choice="required", parallel_tool_calls=False
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    jsonschema.validate(call.function.parsed_arguments, WEATHER_SCHEMA)


@pytest.mark.parametrize(
    ("tools", "tool_choice", "reason"),
    [
        (CHAT_TOOLS[:1], "required", "tool_calls"),
        (CHAT_TOOLS, NAMED, "stop"),
        (
            CHAT_TOOLS,
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
            "tool_calls",
        ),
    ],
)
def test_forced_calls_are_valid_even_from_a_random_model(server, tools, tool_choice, reason):
    body = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False, "seed": 1}
    choice = choice_of(server, **body)
    [(name, arguments)] = calls_of(choice)
    jsonschema.validate(arguments, WEATHER_SCHEMA)
    assert (name, choice["finish_reason"]) == ("weather", reason)
    assert choice_of(server, **body, max_tokens=15)["finish_reason"] == "length"


def test_with_tool_choice_none_a_call_stays_text(server):
    with server.saying(call_text("clock")):
        choice = choice_of(server, tool_choice="none")
    assert choice["message"] == {
        "role": "assistant",
        "content": call_text("clock"),
        "refusal": None,
        "reasoning": None,
        "reasoning_content": None,
    }


def test_flags_override_the_formats_of_the_template(tiny_model):
    options = {"tool_call_parser": "pythonic", "reasoning_parser": "mistral"}
    text = '[THINK]Look it up.[/THINK][weather(city="Oslo", days=3)]'
    with running_server(tiny_model, options) as server, server.saying(text):
        choice = choice_of(server)
    assert calls_of(choice) == [("weather", {"city": "Oslo", "days": 3})]
    assert choice["message"]["reasoning"] == "Look it up."


def test_a_broken_call_can_be_sent_back_to_a_template_that_shows_calls(tiny_model):
    template = (
        "{{ (tools or []) | length }}{% for m in messages %}{% for call in m.tool_calls %}"
        "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}"
        "{% endfor %}{% endfor %}{% endfor %}"
    )
    with running_server(tiny_model, chat_template=template) as server:
        for arguments, expected in [
            ('{"city": "Oslo"}', "city=Oslo"),
            ("", ""),
            ('{"city": "Os', 'INVALID_JSON={"city": "Os'),
            ("[1]", "INVALID_JSON=[1]"),
        ]:
            call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
            messages = [{"role": "assistant", "tool_calls": [call]}]
            tokens = server.post("/tokenize", messages=messages)["tokens"]
            assert server.llm.tokenizer.decode(tokens) == "0" + expected
