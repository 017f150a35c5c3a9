"""For each family's format: a small template in its layout, its tokens, and a model's replies."""

import json
from pathlib import Path
from typing import NamedTuple

from tests.support.constraints import deepseek
from tests.support.models import write_llama


class Family(NamedTuple):
    template: str
    tokens: list[str]
    call: str
    """Reasons "Hm." and asks for the weather in Oslo for 2 days."""
    answer: str
    """Reasons "So." and says "Rain."."""
    history: str
    """How the next prompt ends, once the call has returned "Wet"."""


def _template(user, calling, tool, answer, opening, tools="{{ tools | tojson if tools }}"):
    return (
        tools + "{% for m in messages %}{% if m.role == 'tool' %}" + tool
        + "{% elif m.role != 'assistant' %}" + user + "{% elif m.tool_calls %}" + calling
        + "{% else %}" + answer + "{% endif %}{% endfor %}" + opening
    ).replace("\n", "{{ '\\n' }}")  # fmt: skip


def _each_call(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


def _each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


_ARGS = '{"city": "Oslo", "days": 2}'
_JSON = "{{ f.arguments | tojson }}"

HARMONY = Family(
    _template(
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
        "{{ raise_exception('both') if m.content and m.thinking }}{% if m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>" + _JSON + "<|call|>",
        "<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }} to=assistant"
        "<|channel|>commentary<|message|>{{ m.content }}<|end|>",
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>",
        "<|start|>assistant",
        "Reasoning: {{ reasoning_effort | default('medium') }}\n{{ tools | tojson if tools }}",
    ),
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"],
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.weather <|constrain|>json<|message|>{_ARGS}",
    "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Rain.",
    "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant "
    f"to=functions.weather<|channel|>commentary json<|message|>{_ARGS}<|call|><|start|>"
    "functions.weather to=assistant<|channel|>commentary<|message|>Wet<|end|><|start|>assistant",
)

_GEMMA_CALL = (
    '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}'
    "<tool_call|>"
)
GEMMA = Family(
    _template(
        "<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{{ '<|turn>model\\n' if m.role == 'user' }}",
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
        "{% endif %}"
        + _each_call(
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + _each_argument(
                "{{ ',' if not loop.first }}{{ k }}:"
                """{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}"""
            )
            + "}<tool_call|>"
        ),
        '<|tool_response><|"|>{{ m.content }}<|"|><tool_response|>',
        "{{ m.content }}<turn|>\n",
        "",
    ),
    [
        *("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>', "<|tool_call>"),
        *("<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    _GEMMA_CALL,
    "<|channel>thought\nSo.<channel|>Rain.",
    _GEMMA_CALL + '<|tool_response><|"|>Wet<|"|><tool_response|>',
)


def _with_think_tags(calls, call, tokens, tool="{{ m.content }}", result="Wet"):
    """The layout of the families that reason between `<think>` tags, around their own calls."""
    reply = "<|im_start|><think>{{ m.reasoning_content }}</think>{{ m.content }}"
    template = _template(
        "<|im_start|>{{ m.content }}<|im_end|>",
        f"{reply}{calls}<|im_end|>",
        f"<|im_start|>{tool}<|im_end|>",
        f"{reply}<|im_end|>",
        "<|im_start|><think>",
    )
    history = f"<think>Hm.</think>{call}<|im_end|><|im_start|>{result}<|im_end|><|im_start|><think>"
    tokens = ["<think>", "</think>", *tokens]
    return Family(template, tokens, f"Hm.</think>{call}", "So.</think>Rain.", history)


_DEEPSEEK = "<|tool calls begin|><|tool call begin|>%s<|tool call end|><|tool calls end|>"
_DEEPSEEK_TOKENS = deepseek(_DEEPSEEK % "<|tool sep|>").replace("><", "> <").split()
_KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>%s<|tool_call_argument_begin|>%s"
    "<|tool_call_end|><|tool_calls_section_end|>"
)
FAMILIES = {
    "gpt-oss": HARMONY,
    "gemma4": GEMMA,
    "deepseek-v3": _with_think_tags(
        _each_call(
            deepseek(_DEEPSEEK % ("function<|tool sep|>{{ f.name }}\n```json\n" + _JSON + "\n```"))
        ),
        deepseek(_DEEPSEEK % f"function<|tool sep|>weather\n```json\n{_ARGS}\n```"),
        _DEEPSEEK_TOKENS,
    ),
    "deepseek-v3.1": _with_think_tags(
        _each_call(deepseek(_DEEPSEEK % ("{{ f.name }}<|tool sep|>" + _JSON))),
        deepseek(_DEEPSEEK % f"weather<|tool sep|>{_ARGS}"),
        _DEEPSEEK_TOKENS,
    ),
    "kimi-k2": _with_think_tags(
        _each_call(_KIMI % ("{{ c.id }}", _JSON)),
        _KIMI % ("functions.weather:0", _ARGS),
        (_KIMI % ("", "")).replace("><", "> <").split(),
        "{{ m.tool_call_id }} {{ m.content }}",
        "functions.weather:0 Wet",
    ),
    "glm-4.7": _with_think_tags(
        _each_call(
            "<tool_call>{{ f.name }}"
            + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    ),
    "minimax-m2": _with_think_tags(
        _each_call(
            '<minimax:tool_call>\n<invoke name="{{ f.name }}">\n'
            + _each_argument('<parameter name="{{ k }}">{{ v }}</parameter>\n')
            + "</invoke>\n</minimax:tool_call>"
        ),
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n</minimax:tool_call>',
        ["<minimax:tool_call>", "</minimax:tool_call>"],
    ),
    "olmo3": _with_think_tags(
        _each_call(
            "{# <functions> #}<function_calls>{{ f.name }}("
            + _each_argument("{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}")
            + ")</function_calls>"
        ),
        '<function_calls>weather(city="Oslo", days=2)</function_calls>',
        ["<function_calls>", "</function_calls>"],
    )._replace(tokens=["<function_calls>", "</function_calls>"]),
}


def write_family(folder, family):
    """A random model with the family's template, and its tokens in place of spare special ones."""
    folder = Path(write_llama(folder))
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    for path in list(folder.glob("*token*.json")):
        text = path.read_text("utf-8")
        for spare, token in zip(added[3:], family.tokens, strict=False):
            text = text.replace(json.dumps(spare["content"]), json.dumps(token))
        path.write_text(text, "utf-8")
    (folder / "chat_template.jinja").write_text(family.template, "utf-8")
    return str(folder)
