"""Small chat templates, each with the restrictions of a published one, and prompts from them."""

import functools

from tests.support.constraints import checkpoint
from tokenmill import ChatPrompt, EngineArgs
from tokenmill.config.sections import ModelConfig
from tokenmill.frontend.chat.turn import TurnPlanner
from tokenmill.frontend.text.encoding import PromptEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer

_HERMES = '{# <tool_call> "name": "arguments": #}{% if tools %}{{ tools | tojson }}{% endif %}'
_CALLS = (
    "{% for call in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}"
)
_CALLS_OR_TEXT = "{% if m.tool_calls %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}"
_AFTER_SYSTEM = "messages[messages[0].role == 'system':]"
_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def _alternate(messages):
    wrong = "m.role != loop.cycle('user', 'assistant')"
    return "{% for m in " + messages + " %}" + _refuse(wrong) + "{% endfor %}"


def _turns(messages="messages", body="{{ m.content }}"):
    return (
        "{% for m in " + messages + " %}<|im_start|>{{ m.role }}{{ '\n' }}" + body
        + "<|im_end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
    )  # fmt: skip


_ALTERNATE_AROUND_CALLS = _alternate(f"{_AFTER_SYSTEM} if m.role != 'tool' and not m.tool_calls")

TEMPLATES = {
    "takes anything": _HERMES + _turns(body="{{ m.content }}" + _CALLS),
    "knows no tools": _turns(),
    # DeepSeek-R1-Distill
    "shows only the last system message": (
        "{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}"
        + _turns("messages if m.role != 'system'")
    ),
    # SmolLM3
    "skips later system messages and calls": (
        _HERMES + "{# <think> #}" + _SYSTEM + _turns("messages if m.role != 'system'")
    ),
    # Gemma 2
    "alternates, with no system message": _alternate("messages") + _turns(),
    # Gemma 3
    "alternates after one system message": _alternate(_AFTER_SYSTEM) + _turns(),
    # Mistral Nemo
    "shows the system message only in a last user message": (
        _HERMES
        + _ALTERNATE_AROUND_CALLS
        + _turns(
            _AFTER_SYSTEM,
            "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
            "{{ messages[0].content + '\n\n' }}{% endif %}" + _CALLS_OR_TEXT,
        )
    ),
    # Ministral
    "alternates around calls, and refuses empty answers": (
        _HERMES
        + _ALTERNATE_AROUND_CALLS
        + _turns(
            body=_refuse("m.role == 'assistant' and not m.content and not m.tool_calls")
            + "{{ m.content }}"
            + _CALLS
        )
    ),
    # Llama 3
    "takes one call, and no text beside it": (
        _HERMES + _turns(body=_refuse("m.tool_calls | length > 1") + _CALLS_OR_TEXT)
    ),
    # Qwen3.5
    "needs a user, and the system message first": (
        _HERMES
        + _refuse("'user' not in messages | map(attribute='role')")
        + _turns(body=_refuse("m.role == 'system' and not loop.first") + "{{ m.content }}" + _CALLS)
    ),
    "skips results": _HERMES + _turns("messages if m.role != 'tool'", "{{ m.content }}" + _CALLS),
    "names the developer, but shows one instruction": (
        "{{ messages[0].content if messages[0].role in ('system', 'developer') }}"
        + _turns("messages if m.role in ('user', 'assistant')")
    ),
}


class Chats:
    """What `LLM` does with a chat before it runs, and no model."""

    def __init__(self, model, **options):
        self.tokenizer = Tokenizer(model.text)
        self.planner = TurnPlanner(model, EngineArgs("unused", **options))
        self._encoder = PromptEncoder(self.tokenizer, ModelConfig("m", 2**18, 2**18))

    def turn(self, messages, **options):
        return self.planner.plan(ChatPrompt(messages, **options), None)

    def prompt(self, messages, **options):
        """Has `text` and `token_ids`."""
        return self._encoder.encode(self.turn(messages, **options).prompt)


@functools.cache
def chats(template=None, markers=False):
    """With SmolLM2's tokenizer, and by default its template."""
    return Chats(checkpoint(template, markers))
