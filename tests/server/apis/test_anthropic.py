from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest

from tests.support.tools import CHAT_TOOLS, WEATHER_SCHEMA, call_text

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": WEATHER_SCHEMA}]
GREEDY = {"extra_body": {"temperature": 0}}


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_chat_completion(claude, client):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    body = {"model": "tiny", "messages": HELLO, "system": system}
    message = claude.messages.create(**body, max_tokens=6, **GREEDY)
    chat = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "system", "content": "Be brief."}, *HELLO],
        max_tokens=6,
        temperature=0,
    )
    assert message.content[0].text == chat.choices[0].message.content
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 6)
    assert prompt_tokens(message) == chat.usage.prompt_tokens
    assert claude.messages.count_tokens(**body).input_tokens == chat.usage.prompt_tokens


def test_the_clients_stream_helper_assembles_the_whole_message(thinker):
    text = "<think>Ask the tool.</think>One moment.\n" + call_text("weather", city="東京", days=1)
    body = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "max_tokens": 200}
    with anthropic.Anthropic(base_url=thinker.url, api_key="none") as claude, thinker.saying(text):
        whole = claude.messages.create(**body)
        with claude.messages.stream(**body) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, said, call = message.content
        assert (thinking.thinking, said.text) == ("Ask the tool.", "One moment.")
        assert (call.name, call.input) == ("weather", {"city": "東京", "days": 1})
        assert message.stop_reason == "tool_use"
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    assert streamed.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize(
    "choice",
    [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}],
)
def test_a_forced_call_and_its_result_render_like_the_same_chat(claude, client, choice):
    body = {"model": "tiny", "tools": TOOLS}
    first = claude.messages.create(**body, messages=HELLO, tool_choice=choice, max_tokens=200)
    [call] = first.content
    jsonschema.validate(call.input, WEATHER_SCHEMA)
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    history = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = claude.messages.create(**body, messages=history, max_tokens=4, **GREEDY)
    function = {"name": "weather", "arguments": call.input}
    messages = [
        *HELLO,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call.id, "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    chat = client.chat.completions.create(
        model="tiny", messages=messages, tools=CHAT_TOOLS[:1], max_tokens=4, temperature=0
    )
    assert second.content[0].text == chat.choices[0].message.content
    counted = claude.messages.count_tokens(**body, messages=history)
    assert counted.input_tokens == prompt_tokens(second) == chat.usage.prompt_tokens


def test_stop_reasons(claude, server):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 50}
    with server.saying("one, two, three"):
        stopped = claude.messages.create(**body, stop_sequences=["two"])
        ended = claude.messages.create(**body)
    assert (stopped.content[0].text, stopped.stop_sequence) == ("one, ", "two")
    assert (stopped.stop_reason, ended.stop_reason) == ("stop_sequence", "end_turn")


def test_a_call_that_is_cut_short_keeps_what_it_has(claude, server):
    text = call_text("weather", city="Oslo", days=1)
    length = len(server.llm.tokenizer.encode(text.partition("days")[0] + "days"))
    with server.saying(text):
        message = claude.messages.create(
            model="tiny", messages=HELLO, tools=TOOLS, max_tokens=length
        )
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"city": "Oslo"})


@pytest.mark.parametrize(
    "arguments", ["{'city': 'Oslo'}", '{"days": 1,}', '{"days": NaN}', '{"city": "A "B" C"}']
)
def test_arguments_that_are_not_json_are_kept(claude, server, arguments):
    with server.saying(f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'):
        message = claude.messages.create(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=99)
    assert message.content[0].input == {"INVALID_JSON": arguments}


def test_a_last_message_of_the_assistant_is_continued(claude, reference_tokenizer):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = reference_tokenizer.apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    assert claude.messages.count_tokens(model="tiny", messages=messages).input_tokens == len(
        expected
    )


def test_a_schema_is_refused_for_a_reply_that_has_begun(server):
    error = server.refusal(
        "/v1/messages",
        messages=[*HELLO, {"role": "assistant", "content": "{"}],
        output_config={"format": {"type": "json_schema", "schema": WEATHER_SCHEMA}},
        max_tokens=9,
    )
    assert "output_config.format" in error["message"]


def test_parse_gives_a_model(claude):
    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]

    message = claude.messages.parse(
        model="tiny", messages=HELLO, max_tokens=200, output_format=Verdict
    )
    assert isinstance(message.parsed_output, Verdict)


def test_errors_have_anthropics_shape(claude, server):
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.create(model="other", messages=HELLO, max_tokens=1)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "not_found_error"

    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].*image"):
        claude.messages.create(
            model="tiny", messages=[{"role": "user", "content": [image]}], max_tokens=1, stream=True
        )
    assert server.refusal("/v1/messages", messages=HELLO) == {
        "type": "invalid_request_error",
        "message": "max_tokens is required",
    }
