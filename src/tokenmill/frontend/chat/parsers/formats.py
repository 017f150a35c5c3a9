"""The tool call formats by name, and which one a chat template teaches."""

import re
from collections.abc import Mapping

from tokenmill.frontend.chat.parsers.json_formats import (
    Granite,
    Hermes,
    Llama3,
    Mistral,
    MistralList,
    Phi4Mini,
)
from tokenmill.frontend.chat.parsers.pythonic import Lfm2, Pythonic
from tokenmill.frontend.chat.parsers.qwen_xml import QwenXml
from tokenmill.frontend.chat.parsers.tools import ToolFormat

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
}
"""By the names of `--tool-call-parser`."""

# The first format whose patterns all occur in the template is the one.
_SIGNS = (
    ("qwen3_coder", ("<tool_call>", "<function=", "<parameter=")),
    ("mistral", (r"\[TOOL_CALLS\]",)),
    ("granite", (r"<\|tool_call\|>", r"<\|start_of_role\|>")),
    ("hermes", ("<tool_call>", r"""["']name\\?["']: """, r"""["']arguments\\?["']: """)),
    ("lfm2", (r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",)),
    ("pythonic", (r"\[func_name1\(",)),
    ("phi4_mini_json", (r"functools\[|<\|/tool\|>",)),
    ("llama3_json", (r"<\|(start_header_id|header_start)\|>", r'"parameters\\?": ')),
)


def tool_format(name: str | None, chat_template: str) -> ToolFormat | None:
    """The format of that name, or without a name the template's, if it has one that is known."""
    if name is None:
        found = (n for n, signs in _SIGNS if all(re.search(s, chat_template) for s in signs))
        name = next(found, None)
    if name == "mistral" and "[ARGS]" in chat_template:
        return Mistral()
    return None if name is None else TOOL_FORMATS[name]
