"""Each family's format, detected from its template, through the official clients."""

import json

import anthropic
import jsonschema
import openai
import pytest

from tests.support.formats import FAMILIES, write_family
from tests.support.server import running_server
from tests.support.tools import CHAT_TOOLS, WEATHER, WEATHER_SCHEMA

ASK = [{"role": "user", "content": "Weather in Oslo?"}]
OSLO = {"city": "Oslo", "days": 2}


@pytest.fixture(
    scope="module",
    params=[n if n == "gpt-oss" else pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES],
)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def server(family, tmp_path_factory):
    with running_server(write_family(tmp_path_factory.mktemp("family"), family)) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_chat(family, server, client, stream):
    def ask(messages):
        body = {"model": "tiny", "messages": messages, "tools": CHAT_TOOLS}
        if not stream:
            return client.chat.completions.create(**body).choices[0]
        with client.chat.completions.stream(**body) as events:
            return events.get_final_completion().choices[0]

    with server.saying(family.call):
        first = ask(ASK)
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning.strip()) == ("tool_calls", "Hm.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", OSLO)
    assert not first.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": "Wet"}
    with server.saying(family.answer), server.recording() as prompts:
        second = ask([*ASK, first.message, result])
    assert (second.message.reasoning, second.message.content) == ("So.", "Rain.")
    assert second.finish_reason == "stop"
    assert prompts[0].endswith(family.history)


@pytest.mark.parametrize("stream", [False, True])
def test_responses(family, server, client, stream):
    def ask(**body):
        body |= {"model": "tiny", "tools": [{"type": "function", **WEATHER, "strict": False}]}
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as events:
            return events.get_final_response()

    with server.saying(family.call):
        first = ask(input=ASK)
    thought, call = first.output
    assert (thought.content[0].text.strip(), json.loads(call.arguments)) == ("Hm.", OSLO)
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < 12

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet"}
    with server.saying(family.answer), server.recording() as prompts:
        second = ask(input=[result], previous_response_id=first.id)
    assert (second.output[0].content[0].text, second.output_text) == ("So.", "Rain.")
    assert prompts[0].endswith(family.history)


@pytest.mark.parametrize("stream", [False, True])
def test_messages(family, server, stream):
    def ask(messages):
        tools = [{"name": "weather", "input_schema": WEATHER_SCHEMA}]
        body = {"model": "tiny", "messages": messages, "tools": tools, "max_tokens": 200}
        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude:
            if not stream:
                return claude.messages.create(**body)
            with claude.messages.stream(**body) as events:
                return events.get_final_message()

    with server.saying(family.call):
        first = ask(ASK)
    thought, call = first.content
    assert (thought.thinking.strip(), call.input, first.stop_reason) == ("Hm.", OSLO, "tool_use")

    result = [{"type": "tool_result", "tool_use_id": call.id, "content": "Wet"}]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": result}]
    with server.saying(family.answer), server.recording() as prompts:
        thought, text = ask([*ASK, *turns]).content
    assert (thought.thinking, text.text) == ("So.", "Rain.")
    assert prompts[0].endswith(family.history)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_random_model_is_held_to_its_budget_and_its_schema(client, seed):
    def ask(**body):
        options = {"model": "tiny", "messages": ASK, "seed": seed, "max_tokens": 200}
        budget = {"thinking_token_budget": 3}
        [choice] = client.chat.completions.create(**body, **options, extra_body=budget).choices
        return choice.message

    [call] = ask(tools=CHAT_TOOLS[:1], tool_choice="required", parallel_tool_calls=False).tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER_SCHEMA)
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER_SCHEMA}}
    jsonschema.validate(json.loads(ask(response_format=form).content), WEATHER_SCHEMA)


def test_markers_in_a_users_text_or_a_result_stay_text(family, server):
    def marker_ids(text):
        call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        ids = server.post("/tokenize", messages=messages, tools=CHAT_TOOLS)["tokens"]
        assert server.llm.tokenizer.decode(ids).count(text) >= 2
        return [
            id_ for id_ in ids if id_ in server.llm.tokenizer.convert_tokens_to_ids(family.tokens)
        ]

    assert marker_ids("".join(family.tokens)) == marker_ids("Hello") != []
