"""The parsers against those that Transformers has for the same models."""

import json

import pytest

from tests.support.constraints import checkpoint, encode
from tests.support.replies import join_events
from tokenmill.frontend.chat.plan import ReplyFormat

TYPES = {"city": "string", "days": "integer", "hot": "boolean", "tags": "array", "at": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALLS = [
    ("weather", {"city": '北京, "a": {b}\nc', "days": -2, "hot": True}),
    ("weather", {"city": "12", "tags": ["a", 1.5, None], "at": {"x": {"y": []}}}),
    ("weather", {}),
]
QWEN = ("qwen3", "<|im_start|>assistant\n", "<|im_end|>")
MODELS = {
    "qwen3": ("hermes", *QWEN),
    "qwen3_5": ("qwen3_coder", *QWEN),
    "gemma4": ("gemma4", "gemma4", "<|turn>model\n", "<turn|>"),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_replies_parse_as_in_transformers(model_type):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    from transformers.utils.chat_parsing import parse_response

    [template] = [t for types, t in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types]
    calls_name, reasoning_name, start, end = MODELS[model_type]
    ours = ReplyFormat(
        checkpoint(markers=True), tool_call_parser=calls_name, reasoning_parser=reasoning_name
    )
    opener, closer = ours.reasoning.opener, ours.reasoning.closer
    thoughts = [("", ""), ("", f"{opener}Hm.\n{closer}"), (opener, f"So.{closer}")]
    for opened, thought in [*thoughts, (opener + closer, "")]:
        for content, calls in [("Rain <b>.", []), ("", CALLS), ("One moment.", CALLS[:1])]:
            prompt, text = start + opened, thought + content + ours.call_format.write(calls)
            theirs = parse_response(text + end, template, prefix=prompt, tools=TOOLS)
            parser = ours.plan([], TOOLS).parser(encode(prompt, True))
            reply = join_events(parser.feed(text, last=True))
            assert reply.reasoning.strip() == theirs.get("reasoning_content", "")
            assert reply.content == theirs.get("content", "") == content
            found = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
            functions = [call["function"] for call in theirs.get("tool_calls", [])]
            assert found == [(f["name"], f["arguments"]) for f in functions] == calls
