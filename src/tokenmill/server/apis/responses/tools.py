"""The kinds of tool in `/v1/responses`. The model sees each as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, assert_never

from pydantic import Field, Tag
from pydantic_core import from_json

from tokenmill.errors import InvalidRequestError
from tokenmill.server.apis.chat.schema import Function
from tokenmill.server.apis.chat.translation import (
    HostedTool,
    OfferedTools,
    by_type,
    leave_out_hosted,
    warn_once,
)
from tokenmill.server.apis.common.wire import FreeObject, RequestModel, refusing

SEARCH_FUNCTION = "tool_search"


class _NamedTool(RequestModel):
    name: str
    """What the model calls it by."""
    description: str | None = None
    """Tells the model what it does."""
    defer_loading: bool | None = None
    """Hide the tool until the client's `tool_search` returns it, if the client has one."""

    refused = refusing(
        "only the model itself calls tools here",
        allowed_callers=(["direct"], ["direct", "programmatic"], ["programmatic", "direct"]),
    )
    ignored = frozenset({"output_schema"})


class FunctionTool(_NamedTool):
    type: Literal["function"]
    parameters: FreeObject | None = None
    """A JSON schema."""
    strict: bool | None = None
    """Enforce the schema under `tool_choice: auto` too."""

    def as_json(self) -> FreeObject:
        return {"parameters": None, "strict": None, **super().as_json()}

    def function(self) -> Function:
        return Function(
            name=self.name,
            description=self.description,
            parameters=self.parameters,
            strict=self.strict,
        )


class FreeText(RequestModel):
    type: Literal["text"]


class InputGrammar(RequestModel):
    """A regex is enforced. A Lark grammar is only shown to the model."""

    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    """The language of `definition`."""
    definition: str
    """What the tool's input should match."""


class CustomTool(_NamedTool):
    """The model sees a function with one string parameter, `input`."""

    type: Literal["custom"]
    format: Annotated[FreeText | InputGrammar, Field(discriminator="type")] | None = None
    """The form of its input. By default, any text."""

    def function(self) -> Function:
        text: FreeObject = {"type": "string"}
        match self.format:
            case InputGrammar(syntax="regex", definition=regex):
                text["pattern"] = f"^(?:{regex})$"
            case InputGrammar(definition=grammar):
                text["description"] = f"Text in this Lark grammar:\n{grammar}"
                warn_once("The Lark grammar of the tool %r is shown, not enforced", self.name[:80])
        return Function(
            name=self.name,
            description=self.description,
            parameters={"type": "object", "properties": {"input": text}, "required": ["input"]},
            strict="pattern" in text or None,
        )


def custom_input(arguments: str, *, cut: bool) -> str:
    """The one string in a custom tool's arguments, under any key; failing that, all their text."""
    try:
        parsed: FreeObject = from_json(arguments or "{}", allow_partial=cut and "trailing-strings")
    except ValueError:
        return arguments
    values = [parsed["input"]] if "input" in parsed else list(parsed.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


class NamespaceTool(RequestModel):
    """The model sees each of its tools as `NAMESPACE__NAME`."""

    type: Literal["namespace"]
    name: str = Field(max_length=256)
    """Goes before the name of each of its tools."""
    description: str = ""
    """Shown once, with the first of its tools."""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]
    """Its members."""


class SearchTool(RequestModel):
    """Finds deferred tools. Only the client can run it; without it, no tool is deferred."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    """With `server`, the tool is left out."""
    description: str | None = None
    """Tells the model what it does."""
    parameters: FreeObject | None = None
    """The JSON schema of a search."""

    def function(self) -> Function:
        return Function(
            name=SEARCH_FUNCTION, description=self.description, parameters=self.parameters
        )


ResponsesTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[SearchTool, Tag("tool_search")]
    | Annotated[HostedTool, Tag("hosted")],
    by_type("function"),
]


class ToolName(RequestModel):
    type: Literal["function", "custom"]
    """The kind of tool."""
    name: str
    """One of the request's tools."""
    namespace: str | None = None
    """The namespace that the tool is in, if any."""

    ignored = frozenset({"description", "parameters", "strict"})


class AllowedToolNames(RequestModel):
    """The model can call only these."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    """With `required`, the model must call one."""
    tools: list[
        Annotated[
            Annotated[ToolName, Tag("function")]
            | Annotated[ToolName, Tag("custom")]
            | Annotated[HostedTool, Tag("hosted")],
            by_type("function"),
        ]
    ]
    """Some of the request's tools. Hosted ones are left out."""


ToolChoice = (
    Literal["none", "auto", "required"]
    | Annotated[ToolName | AllowedToolNames, Field(discriminator="type")]
)


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def chat_choice(choice: ToolChoice) -> str | FreeObject:
    def named(tool: ToolName) -> FreeObject:
        return {"function": {"name": function_name(tool.namespace, tool.name)}}

    if isinstance(choice, AllowedToolNames):
        names = [tool for tool in choice.tools if isinstance(tool, ToolName)]
        allowed: FreeObject = {"mode": choice.mode, "tools": [*map(named, names)]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice if isinstance(choice, str) else named(choice)


class Callee(NamedTuple):
    """A tool as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolbox:
    """The tools of one request: as functions for the model, and back."""

    def __init__(self, tools: Sequence[ResponsesTool]) -> None:
        self.offered = OfferedTools()
        self.callees: dict[str, Callee] = {}
        """By the name of their function."""
        self._can_search = False
        leave_out_hosted(tools)
        self.add(tools)

    def add(self, tools: Sequence[ResponsesTool]) -> None:
        """List them at the start of the prompt."""
        self._can_search |= any(
            isinstance(tool, SearchTool) and tool.execution == "client" for tool in tools
        )
        for function in self._functions(tools, with_deferred=not self._can_search):
            self.offered.add(function)

    def load(self, tools: Sequence[ResponsesTool]) -> str:
        """Returns the text that defines them for the model."""
        return "\n".join(map(self.offered.load, self._functions(tools, with_deferred=True)))

    def _functions(
        self, tools: Sequence[ResponsesTool], *, with_deferred: bool
    ) -> Iterator[Function]:
        for tool in tools:
            match tool:
                case FunctionTool() | CustomTool():
                    if with_deferred or not tool.defer_loading:
                        yield self._register(tool.function(), Callee(tool.type, tool.name))
                case NamespaceTool():
                    about = tool.description  # Said once, with the first of its tools.
                    for member in tool.tools:
                        if with_deferred or not member.defer_loading:
                            function = member.function()
                            texts = filter(None, [about, function.description])
                            function.description, about = "\n\n".join(texts) or None, ""
                            callee = Callee(member.type, member.name, tool.name)
                            yield self._register(function, callee)
                case SearchTool():
                    if tool.execution == "client":
                        yield self._register(tool.function(), Callee(tool.type, SEARCH_FUNCTION))
                case HostedTool():
                    pass
                case _:
                    assert_never(tool)

    def _register(self, function: Function, callee: Callee) -> Function:
        function.name = name = function_name(callee.namespace, callee.name)
        if self.callees.setdefault(name, callee) != callee:
            raise InvalidRequestError(f"tools has two that would be named {name[:200]!r}", "tools")
        return function
