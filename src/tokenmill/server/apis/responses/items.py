"""The items of a conversation in `/v1/responses`."""

from typing import Annotated, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from tokenmill.server.apis.chat.schema import Content, RefusalPart, TextPart, text_of
from tokenmill.server.apis.chat.translation import omitted
from tokenmill.server.apis.common.wire import FreeObject, RequestModel
from tokenmill.server.apis.responses.tools import ResponsesTool


class _Item(RequestModel):
    id: str | None = None

    ignored = frozenset(
        {
            "caller",
            "created_by",
            "internal_chat_message_metadata_passthrough",
            "parsed_arguments",
            "phase",
            "status",
        }
    )


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def as_json(self) -> FreeObject:
        """With the content in the form that the API gives back."""
        part: FreeObject = {"type": "input_text"}
        if self.role == "assistant":
            part = {"type": "output_text", "annotations": [], "logprobs": []}
        content = self.content
        texts = [content] if isinstance(content, str) else [text_of([each]) for each in content]
        return {**super().as_json(), "content": [{**part, "text": text} for text in texts]}


class ReasoningPart(RequestModel):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class ReasoningItem(_Item):
    """The model reads `content`, or failing that `summary`."""

    type: Literal["reasoning"]
    content: list[ReasoningPart] | None = None
    summary: list[ReasoningPart] = Field(default_factory=list)

    ignored = _Item.ignored | {"encrypted_content"}


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class SearchCallItem(_Item):
    type: Literal["tool_search_call"]
    call_id: str
    execution: Literal["client"] = "client"
    arguments: FreeObject


class MediaPart(BaseModel):
    """In a tool's output. The model reads a note that it was left out."""

    type: Literal["input_image", "input_file", "input_audio"]


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    """Without one, the output answers no call, and the model reads it as a message of the user."""
    output: str | list[Annotated[TextPart | RefusalPart | MediaPart, Field(discriminator="type")]]

    ignored = _Item.ignored | {"name", "namespace"}

    def text(self) -> str:
        if isinstance(self.output, str):
            return self.output
        return "\n".join(
            omitted(part.type.removeprefix("input_"))
            if isinstance(part, MediaPart)
            else text_of([part])
            for part in self.output
        )

    def as_json(self) -> FreeObject:
        return {**super().as_json(), "output": self.text()}


class _ToolsItem(_Item):
    tools: list[ResponsesTool]


class SearchOutputItem(_ToolsItem):
    """Its tools can be called from here on."""

    type: Literal["tool_search_output"]
    call_id: str
    execution: Literal["client"] = "client"


class AdditionalToolsItem(_ToolsItem):
    """Its tools can be called from here on."""

    type: Literal["additional_tools"]
    role: Literal["developer", "system"] = "developer"


class ItemReference(RequestModel):
    """Stands for an item in the output of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _item_type(item: object) -> str:
    """A message and a reference may both leave their type out."""
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    is_reference = fields.keys() - {"type"} == {"id"}
    return str(fields.get("type") or ("item_reference" if is_reference else "message"))


_Tagged = (
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CallOutputItem, Tag("custom_tool_call_output")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[SearchOutputItem, Tag("tool_search_output")]
    | Annotated[AdditionalToolsItem, Tag("additional_tools")]
)
Item = Annotated[_Tagged, Discriminator(_item_type)]
InputItem = Annotated[
    _Tagged | Annotated[ItemReference, Tag("item_reference")], Discriminator(_item_type)
]
