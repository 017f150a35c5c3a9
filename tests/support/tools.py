"""One tool, and calls to it, for the tests of the chat APIs."""

import json

# Every value is bounded, so even a random model ends its call.
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": WEATHER_SCHEMA}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
CHAT_TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def call_text(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"
