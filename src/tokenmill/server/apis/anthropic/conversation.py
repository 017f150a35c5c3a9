"""From Anthropic's messages and tools to those of a chat."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import assert_never

from tokenmill.errors import InvalidRequestError
from tokenmill.server.apis.anthropic.schema import (
    Block,
    ClientTool,
    ContentBlock,
    CountTokensRequest,
    DocumentBlock,
    ImageBlock,
    InputMessage,
    KeptThinking,
    SearchResultBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolDefinition,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from tokenmill.server.apis.anthropic.signature import read_signature
from tokenmill.server.apis.chat.schema import Function, TextPart, text_of
from tokenmill.server.apis.chat.translation import (
    OfferedTools,
    forget_reasoning,
    leave_out_hosted,
    omitted,
)
from tokenmill.server.apis.common.wire import FreeObject

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Opens a system block of Claude Code's. Its hash varies, which would defeat the prefix cache."""


def chat_messages(body: CountTokensRequest, offered: OfferedTools) -> list[FreeObject]:
    """The request's tools, and those that its messages bring, go into `offered`."""
    reader = _BlockReader(body, offered)
    messages = list(reader.messages("system", _as_blocks(body.system or [])))
    for role, blocks in _turns(body.messages):
        messages += reader.messages(role, blocks)
    for edit in body.context_management.edits:
        if isinstance(edit.keep, KeptThinking) and edit.keep.type == "thinking_turns":
            # A turn that has only just begun has no thinking yet, and is not counted.
            is_new_turn = bool(messages) and messages[-1]["role"] == "user"
            forget_reasoning(messages, edit.keep.value + is_new_turn)
    return messages


def _turns(messages: Sequence[InputMessage]) -> Iterator[tuple[str, list[Block]]]:
    """The API reads consecutive messages of one role as one turn."""
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    for role, turn in itertools.groupby(enumerate(messages), lambda pair: pair[1].role):
        blocks: dict[str, Block] = {}
        for index, message in turn:
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            for position, block in enumerate(_as_blocks(message.content)):
                if not (is_cleared and isinstance(block, TextPart)):
                    blocks[f"messages[{index}].content[{position}]"] = block
        if not any(isinstance(block, ToolResultBlock) for block in blocks.values()):
            for where, block in blocks.items():
                if _is_media(block):
                    raise InvalidRequestError(
                        f"{where} has the type {block.type!r}, but this model reads only text",
                        where,
                    )
        yield role, list(blocks.values())


def _as_blocks(content: str | Sequence[Block]) -> Sequence[Block]:
    return [TextPart(type="text", text=content)] if isinstance(content, str) else content


def _is_media(block: Block) -> bool:
    is_file = isinstance(block, DocumentBlock) and block.source.type not in ("text", "content")
    return is_file or isinstance(block, ImageBlock)


class _BlockReader:
    """Reads a request's blocks in their order, and notes the tools that they load."""

    def __init__(self, body: CountTokensRequest, offered: OfferedTools) -> None:
        leave_out_hosted(body.tools)
        self._offered = offered
        self._functions: dict[str, Function] = {}
        # Nothing would find a deferred tool in place of the hosted search, so none is deferred.
        lacks_search = any(tool.type.startswith("tool_search") for tool in body.tools)
        for tool in body.tools:
            if isinstance(tool, ClientTool):
                self._functions[tool.name] = function = _function(tool)
                if lacks_search or not tool.defer_loading:
                    offered.add(function)

    def messages(self, role: str, blocks: Sequence[Block]) -> Iterator[FreeObject]:
        calls = [block for block in blocks if isinstance(block, ToolUseBlock)]
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        if (calls and role != "assistant") or (results and role != "user"):
            raise InvalidRequestError(
                "tool_use belongs in a message of the assistant, and tool_result in one of the "
                "user",
                "messages",
            )
        for result in results:
            content = "\n".join(self._texts(_as_blocks(result.content)))
            content = f"Error: {content}" if result.is_error else content
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        texts = self._texts(blocks)
        if role == "assistant":
            thoughts = [
                block.thinking or read_signature(block.signature)
                for block in blocks
                if isinstance(block, ThinkingBlock)
            ]
            yield {
                "role": role,
                "content": "\n".join(texts),
                "reasoning": "\n".join(thoughts) or None,
                "tool_calls": [
                    {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
                    for call in calls
                ],
            }
        elif role == "system":
            if content := "\n".join(filter(None, map(_without_billing_header, texts))):
                yield {"role": role, "content": content}
        elif texts or not results:
            yield {"role": role, "content": "\n".join(texts)}

    def _texts(self, blocks: Sequence[Block]) -> list[str]:
        return [
            self._text(block)
            for block in blocks
            if isinstance(block, ContentBlock | ToolChangeBlock)
        ]

    def _text(self, block: ContentBlock | ToolChangeBlock) -> str:
        match block:
            case TextPart():
                return block.text
            case ImageBlock():
                return omitted(block.type)
            case DocumentBlock():
                content = _as_blocks(block.source.content or block.source.data)
                texts = [omitted(block.type)] if _is_media(block) else self._texts(content)
                return "\n".join(filter(None, [block.title, block.context, *texts]))
            case SearchResultBlock():
                return "\n".join([block.title, block.source, text_of(block.content)])
            case ToolReferenceBlock():
                return self._load(block.tool_name)
            case ToolChangeBlock(tool=tool):
                if isinstance(tool, ToolDefinition):
                    name = tool.definition.name
                    self._functions[name] = _function(tool.definition)
                else:
                    name = tool.tool_name
                is_added = block.type == "tool_addition"
                return self._load(name) if is_added else self._offered.withdraw(name)
            case _:
                assert_never(block)

    def _load(self, name: str) -> str:
        """The tool may have gone since, as when its MCP server has closed."""
        function = self._functions.get(name)
        return self._offered.load(function) if function else self._offered.withdraw(name)


def _without_billing_header(text: str) -> str:
    """A proxy may have joined the header's block to the next one."""
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


def _function(tool: ClientTool) -> Function:
    description = tool.description
    if tool.input_examples:
        examples = "Example inputs: " + json.dumps(tool.input_examples, ensure_ascii=False)
        description = "\n\n".join(filter(None, [description, examples]))
    return Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
