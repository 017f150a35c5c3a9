"""The tool call formats by name, and which one a chat template teaches."""

import re
from collections.abc import Mapping

from tokenmill.frontend.chat.parsers.gemma import Gemma4
from tokenmill.frontend.chat.parsers.harmony import Harmony
from tokenmill.frontend.chat.parsers.json_formats import (
    Granite,
    Hermes,
    Llama3,
    Mistral,
    MistralList,
    Nemotron,
    Phi4Mini,
)
from tokenmill.frontend.chat.parsers.pythonic import Lfm2, Olmo3, Pythonic
from tokenmill.frontend.chat.parsers.sections import DeepSeekV3, DeepSeekV31, KimiK2
from tokenmill.frontend.chat.parsers.tools import ToolFormat
from tokenmill.frontend.chat.parsers.xml_formats import Glm45, Glm47, MinimaxM2, QwenXml

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    "hermes": Hermes(),
    "qwen3_coder": QwenXml(),
    "qwen3_xml": QwenXml(),
    "llama3_json": Llama3(),
    "llama4_json": Llama3(),
    "mistral": MistralList(),
    "granite": Granite(),
    "granite4": Hermes(),
    "pythonic": Pythonic(),
    "llama4_pythonic": Pythonic(),
    "lfm2": Lfm2(),
    "phi4_mini_json": Phi4Mini(),
    "qwen3_json": Hermes(),
    "gemma4": Gemma4(),
    "openai": Harmony(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "kimi_k2": KimiK2(),
    "glm45": Glm45(),
    "glm47": Glm47(),
    "minimax_m2": MinimaxM2(),
    "olmo3": Olmo3(),
    "nemotron_json": Nemotron(),
}
"""By the names of `--tool-call-parser`."""

# The first format whose patterns all occur in the template is the one.
_SIGNS = (
    ("qwen3_coder", ("<tool_call>", "<function=", "<parameter=")),
    ("gemma4", (r"<\|tool_call>call:",)),
    ("openai", (r"<\|start\|>", r"<\|channel\|>", r"<\|message\|>")),
    ("deepseek_v3", (DeepSeekV3.openers[0], "```json")),
    ("deepseek_v31", (DeepSeekV31.openers[0],)),
    ("kimi_k2", (r"<\|tool_calls_section_begin\|>",)),
    ("glm45", ("<tool_call>", "<arg_key>", "<arg_value>")),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("olmo3", ("<function_calls>", "<functions>")),
    ("nemotron_json", ("<TOOLCALL>",)),
    ("mistral", (r"\[TOOL_CALLS\]",)),
    ("granite", (r"<\|tool_call\|>", r"<\|start_of_role\|>")),
    ("hermes", ("<tool_call>", r"""["']name\\?["']: """, r"""["']arguments\\?["']: """)),
    ("lfm2", (r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",)),
    ("pythonic", (r"\[func_name1\(",)),
    ("phi4_mini_json", (r"functools\[|<\|/tool\|>",)),
    ("llama3_json", (r"<\|(start_header_id|header_start)\|>", r'"parameters\\?": ')),
    # Mistral Small 3's shows no call. It is last, as fine-tunes add other formats to it.
    ("mistral", (r"\[SYSTEM_PROMPT\]",)),
)


def tool_format(name: str | None, chat_template: str) -> ToolFormat | None:
    """The format of that name, or without a name the template's, if it has one that is known."""
    if name is None:
        found = (n for n, signs in _SIGNS if all(re.search(s, chat_template) for s in signs))
        name = next(found, None)
    if name == "mistral" and "[ARGS]" in chat_template:
        return Mistral()
    if name in ("glm45", "glm47") and "<arg_value>" in chat_template:  # vLLM reads both as one.
        name = "glm47" if "</arg_key><arg_value>" in chat_template else "glm45"
    return None if name is None else TOOL_FORMATS[name]
