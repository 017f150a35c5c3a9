"""From Anthropic's messages and tools to those of a chat."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, assert_never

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
from tokenmill.server.apis.chat.schema import Function, TextPart, image_part, text_of
from tokenmill.server.apis.chat.translation import (
    OfferedTools,
    OwnPart,
    Piece,
    as_content,
    forget_reasoning,
    leave_out_hosted,
    omitted,
)
from tokenmill.server.apis.common.wire import FreeObject

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Opens a system block of Claude Code's. Its hash varies, which would defeat the prefix cache."""


Blocks: TypeAlias = Mapping[str, Block]
"""In order, by their places in the request."""


def chat_messages(
    body: CountTokensRequest, offered: OfferedTools, takes_images: bool
) -> list[FreeObject]:
    """The request's tools, and those that its messages bring, go into `offered`."""
    reader = _BlockReader(body, offered, takes_images)
    messages = list(reader.messages("system", _as_blocks(body.system or [], "system")))
    for role, blocks in _turns(body.messages, takes_images):
        messages += reader.messages(role, blocks)
    for edit in body.context_management.edits:
        if isinstance(edit.keep, KeptThinking) and edit.keep.type == "thinking_turns":
            # A turn that has only just begun has no thinking yet, and is not counted.
            is_new_turn = bool(messages) and messages[-1]["role"] == "user"
            forget_reasoning(messages, edit.keep.value + is_new_turn)
    return messages


def _turns(messages: Sequence[InputMessage], takes_images: bool) -> Iterator[tuple[str, Blocks]]:
    """The API reads consecutive messages of one role as one turn."""
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    for role, turn in itertools.groupby(enumerate(messages), lambda pair: pair[1].role):
        blocks: dict[str, Block] = {}
        for index, message in turn:
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            for where, block in _as_blocks(message.content, f"messages[{index}].content").items():
                if not (is_cleared and isinstance(block, TextPart)):
                    blocks[where] = block
        if not any(isinstance(block, ToolResultBlock) for block in blocks.values()):
            for where, block in blocks.items():
                if _is_file(block) or (isinstance(block, ImageBlock) and not takes_images):
                    raise InvalidRequestError(
                        f"{where} has the type {block.type!r}, which this model does not take",
                        where,
                    )
        yield role, blocks


def _as_blocks(content: str | Sequence[Block], where: str) -> Blocks:
    if isinstance(content, str):
        return {where: TextPart(type="text", text=content)}
    return {f"{where}[{position}]": block for position, block in enumerate(content)}


def _is_file(block: Block) -> bool:
    return isinstance(block, DocumentBlock) and block.source.type not in ("text", "content")


class _BlockReader:
    """Reads a request's blocks in their order, and notes the tools that they load."""

    def __init__(self, body: CountTokensRequest, offered: OfferedTools, takes_images: bool) -> None:
        leave_out_hosted(body.tools)
        self._offered, self._takes_images = offered, takes_images
        self._functions: dict[str, Function] = {}
        # Nothing would find a deferred tool in place of the hosted search, so none is deferred.
        lacks_search = any(tool.type.startswith("tool_search") for tool in body.tools)
        for tool in body.tools:
            if isinstance(tool, ClientTool):
                self._functions[tool.name] = function = _function(tool)
                if lacks_search or not tool.defer_loading:
                    offered.add(function)

    def messages(self, role: str, blocks: Blocks) -> Iterator[FreeObject]:
        calls = [block for block in blocks.values() if isinstance(block, ToolUseBlock)]
        results = {at: block for at, block in blocks.items() if isinstance(block, ToolResultBlock)}
        if (calls and role != "assistant") or (results and role != "user"):
            raise InvalidRequestError(
                "tool_use belongs in a message of the assistant, and tool_result in one of the "
                "user",
                "messages",
            )
        for where, result in results.items():
            pieces = self._pieces(_as_blocks(result.content, f"{where}.content"))
            if result.is_error:
                text = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
                pieces.insert(0, f"Error: {text}")
            yield {
                "role": "tool",
                "tool_call_id": result.tool_use_id,
                "content": as_content(pieces),
            }
        pieces = self._pieces(blocks, as_parts=self._takes_images)
        if role == "assistant":
            thoughts = [
                block.thinking or read_signature(block.signature)
                for block in blocks.values()
                if isinstance(block, ThinkingBlock)
            ]
            yield {
                "role": role,
                "content": as_content(pieces),
                "reasoning": "\n".join(thoughts) or None,
                "tool_calls": [
                    {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
                    for call in calls
                ],
            }
        elif role == "system":
            if content := as_content([*filter(None, map(_without_billing_header, pieces))]):
                yield {"role": role, "content": content}
        elif pieces or not results:
            yield {"role": role, "content": as_content(pieces)}

    def _pieces(self, blocks: Blocks, *, as_parts: bool = False) -> list[Piece]:
        """With `as_parts`, neighbouring text blocks of one message stay apart."""
        pieces: list[Piece] = []
        after_text = ""
        for where, block in blocks.items():
            content = where.removesuffix("]").rstrip(
                "[0123456789"
            )  # Such as `messages[2].content`.
            if as_parts and isinstance(block, TextPart) and content == after_text:
                pieces.append(OwnPart(block.text))
            elif isinstance(block, DocumentBlock):
                pieces += self._document(block, where)
            elif isinstance(block, ContentBlock | ToolChangeBlock):
                pieces.append(self._piece(block, where))
            after_text = content if isinstance(block, TextPart) else ""
        return pieces

    def _document(self, block: DocumentBlock, where: str) -> list[Piece]:
        content = _as_blocks(block.source.content or block.source.data, f"{where}.source.content")
        own = [omitted(block.type)] if _is_file(block) else self._pieces(content)
        return [each for each in (block.title, block.context, *own) if each] or [""]

    def _piece(
        self,
        block: TextPart | ImageBlock | SearchResultBlock | ToolReferenceBlock | ToolChangeBlock,
        where: str,
    ) -> Piece:
        match block:
            case TextPart():
                return block.text
            case ImageBlock() if self._takes_images:
                return image_part(block.url(), where)
            case ImageBlock():
                return omitted(block.type)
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


def _without_billing_header(piece: Piece) -> Piece:
    """A proxy may have joined the header's block to the next one."""
    if isinstance(piece, str) and piece.startswith(_BILLING_HEADER):
        return piece.partition("\n")[2].lstrip("\n")
    return piece


def _function(tool: ClientTool) -> Function:
    description = tool.description
    if tool.input_examples:
        examples = "Example inputs: " + json.dumps(tool.input_examples, ensure_ascii=False)
        description = "\n\n".join(filter(None, [description, examples]))
    return Function(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict
    )
