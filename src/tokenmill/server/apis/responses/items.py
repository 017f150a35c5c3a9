"""The items of a conversation in `/v1/responses`."""

from typing import Annotated, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from tokenmill.server.apis.chat.schema import (
    Detail,
    ImageUrl,
    RefusalPart,
    TextPart,
    image_part,
    text_of,
)
from tokenmill.server.apis.chat.translation import omitted
from tokenmill.server.apis.common.wire import FreeObject, RequestModel
from tokenmill.server.apis.responses.tools import ResponsesTool


class _Item(RequestModel):
    id: str | None = None
    """Names the item in a stored response. By default it gets a new one."""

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


class InputImage(RequestModel):
    """In a tool's output, a model that takes no images reads a note that it was left out."""

    type: Literal["input_image"]
    image_url: str | ImageUrl | None = None
    """A data URL, or one that `--allowed-media-domains` or `--allowed-local-media-path` covers."""
    detail: Detail = "auto"
    """`low` shrinks the image to fit 512 by 512 pixels. The others leave its size to the model."""

    ignored = frozenset({"file_id", "uuid"})

    def as_part(self, label: str) -> FreeObject:
        """Some clients give `image_url` in the form of a chat."""
        if isinstance(given := self.image_url, ImageUrl):
            return image_part(given.url, label, given.detail or self.detail)
        return image_part(given, label, self.detail)


class MediaPart(BaseModel):
    """In a tool's output. The model reads a note that it was left out."""

    type: Literal["input_file", "input_audio"]
    """The kind of part."""

    def note(self) -> TextPart:
        return TextPart(type="input_text", text=omitted(self.type.removeprefix("input_")))


Part = TextPart | RefusalPart | InputImage


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    """Who speaks."""
    content: str | list[Annotated[Part, Field(discriminator="type")]]
    """Text, or a list of parts."""

    def as_json(self) -> FreeObject:
        """With the content in the form that the API gives back."""
        part: FreeObject = {"type": "input_text"}
        if self.role == "assistant":
            part = {"type": "output_text", "annotations": [], "logprobs": []}
        if isinstance(self.content, str):
            return {**super().as_json(), "content": [{**part, "text": self.content}]}
        content = [
            each.as_json() if isinstance(each, InputImage) else {**part, "text": text_of([each])}
            for each in self.content
        ]
        return {**super().as_json(), "content": content}


class ReasoningPart(RequestModel):
    type: Literal["reasoning_text", "summary_text", "text"]
    """The three are read alike."""
    text: str
    """Earlier reasoning, or its summary."""


class ReasoningItem(_Item):
    """The model reads `content`, or failing that `summary`."""

    type: Literal["reasoning"]
    content: list[ReasoningPart] | None = None
    """The assistant's earlier reasoning."""
    summary: list[ReasoningPart] = Field(default_factory=list)
    """Read in place of a `content` that is missing."""

    ignored = _Item.ignored | {"encrypted_content"}


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    """What its output gives as `call_id`."""
    name: str
    """The tool that was called."""
    namespace: str | None = None
    """The namespace that the tool is in, if any."""
    arguments: str
    """A JSON object, as text."""


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    """What its output gives as `call_id`."""
    name: str
    """The tool that was called."""
    namespace: str | None = None
    """The namespace that the tool is in, if any."""
    input: str
    """The text for the tool."""


class SearchCallItem(_Item):
    type: Literal["tool_search_call"]
    call_id: str
    """What its output gives as `call_id`."""
    execution: Literal["client"] = "client"
    arguments: FreeObject
    """Of the search."""


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    """The two are read alike."""
    call_id: str | None = None
    """Without one, the output answers no call, and the model reads it as a message of the user."""
    output: str | list[Annotated[Part | MediaPart, Field(discriminator="type")]]
    """What the tool returned."""

    ignored = _Item.ignored | {"name", "namespace"}

    def as_json(self) -> FreeObject:
        """Without an image, the output is the text that the model reads."""
        if isinstance(self.output, str):
            return super().as_json()
        kept = [part.note() if isinstance(part, MediaPart) else part for part in self.output]
        texts = [part for part in kept if not isinstance(part, InputImage)]
        output = text_of(texts) if len(texts) == len(kept) else [part.as_json() for part in kept]
        return {**super().as_json(), "output": output}


class _ToolsItem(_Item):
    tools: list[ResponsesTool]
    """The model reads their definitions at this place in the conversation."""


class SearchOutputItem(_ToolsItem):
    """Its tools can be called from here on."""

    type: Literal["tool_search_output"]
    call_id: str
    """The search that it answers."""
    execution: Literal["client"] = "client"


class AdditionalToolsItem(_ToolsItem):
    """Its tools can be called from here on."""

    type: Literal["additional_tools"]
    role: Literal["developer", "system"] = "developer"
    """The two are read alike."""


class ItemReference(RequestModel):
    """Stands for an item in the output of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str
    """The item's id."""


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
