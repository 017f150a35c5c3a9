import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.tools import CHAT_TOOLS, CLOCK, WEATHER, WEATHER_SCHEMA, call_text

PATH = "/v1/responses"
TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]


def test_a_response_is_the_chat_completion(client):
    sampling = {"model": "tiny", "temperature": 0}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = client.chat.completions.create(messages=messages, max_tokens=6, **sampling)
    response = client.responses.create(
        input="Hello", instructions="Be brief.", max_output_tokens=6, **sampling
    )
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_the_clients_stream_helper_assembles_reasoning_text_and_calls(thinker):
    client = openai.OpenAI(base_url=f"{thinker.url}/v1", api_key="none")
    text = "<think>Ask the tool.</think>One moment.\n" + call_text("weather", city="Oslo", days=1)
    with (
        client,
        thinker.saying(text),
        client.responses.stream(model="tiny", input="Weather?", tools=TOOLS) as stream,
    ):
        events = list(stream)
        response = stream.get_final_response()

    def streamed(kind):
        return "".join(e.delta for e in events if e.type == f"response.{kind}.delta")

    reasoning, _, call = response.output
    assert reasoning.content[0].text == streamed("reasoning_text") == "Ask the tool."
    assert response.output_text == streamed("output_text") == "One moment."
    assert call.arguments == streamed("function_call_arguments") == '{"city": "Oslo", "days": 1}'
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert events[0].response.output == []
    thought = thinker.llm.tokenizer.encode("<think>Ask the tool.")
    assert response.usage.output_tokens_details.reasoning_tokens == len(thought)


def test_a_round_trip_renders_like_the_same_chat(client, server):
    ask = {"role": "user", "content": [{"type": "input_text", "text": "Weather and time?"}]}
    text = "Wait.\n" + call_text("weather", city="Oslo", days=1) + "\n" + call_text("clock")
    with server.saying(text):
        first = client.responses.create(model="tiny", input=[ask], tools=TOOLS)
    calls = first.output[1:]
    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": call.name.upper()}
        for call in calls
    ]
    second = client.responses.create(
        model="tiny",
        input=[ask, *first.output, *outputs],
        tools=TOOLS,
        temperature=0,
        max_output_tokens=4,
    )
    tool_calls = [
        {
            "id": c.call_id,
            "type": "function",
            "function": {"name": c.name, "arguments": c.arguments},
        }
        for c in calls
    ]
    messages = [
        {"role": "user", "content": "Weather and time?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": tool_calls},
        *({"role": "tool", "tool_call_id": o["call_id"], "content": o["output"]} for o in outputs),
    ]
    chat = client.chat.completions.create(
        model="tiny", messages=messages, tools=CHAT_TOOLS, temperature=0, max_tokens=4
    )
    assert second.usage.input_tokens == chat.usage.prompt_tokens
    assert second.output_text == chat.choices[0].message.content


def test_a_named_function_is_enforced(client):
    choice = {"type": "function", "name": "weather"}
    [call] = client.responses.create(
        model="tiny", input="?", tools=TOOLS, tool_choice=choice
    ).output
    jsonschema.validate(json.loads(call.arguments), WEATHER_SCHEMA)


def test_parse_gives_a_model(client):
    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]

    response = client.responses.parse(model="tiny", input="?", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [*TOOLS, {"type": "functon", "name": "a"}]}, "tools[2]"),
        ({"tools": [*TOOLS, {"type": "local_shell"}]}, "tools[2]"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": " a" * 3000}, "input"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, body, param):
    assert server.refusal(PATH, **{"input": "Hello", **body})["param"] == param
