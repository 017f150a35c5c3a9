"""The formats with a tag for each parameter: Qwen3-Coder, GLM and MiniMax-M2."""

from collections.abc import Sequence
from dataclasses import replace

from tokenmill.config.json import Json
from tokenmill.frontend.chat.parsers.scanner import Parse, Scanner
from tokenmill.frontend.chat.parsers.tagged_parameters import ParameterTags
from tokenmill.frontend.chat.parsers.tools import (
    NAME,
    THINK_TAGS,
    Calls,
    Tool,
    ToolFormat,
    repeated,
    skip_closers,
)
from tokenmill.grammar.lark import LarkWriter, literal, one_of

_FUNCTION = "<function="


class QwenXml(ToolFormat):
    """`<tool_call><function=f><parameter=a>value</parameter></function></tool_call>`.

    A line break follows each tag and each value.
    """

    openers = ("<tool_call>", _FUNCTION)  # Qwen3-Coder often leaves out the first.
    other_markers = ("</tool_call>",)
    after_opener = (_FUNCTION,)
    _tags = ParameterTags(
        "<parameter=",
        (">",),
        "</parameter>",
        padding="\n",
        other_ends=("\n<parameter=", "\n</function>"),
    )

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        if opener != _FUNCTION:
            yield from scanner.expect(_FUNCTION)
        tool = calls.tool((yield from scanner.run(NAME)))
        yield from scanner.expect(">")
        yield from self._tags.parse(tool, scanner, calls, "</function>")
        yield from skip_closers(scanner, "</function>", "</tool_call>")

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        bodies = [_body(lark, f"{tool.name}>\n", self._tags, tool) for tool in tools]
        function = lark.rule(f'{one_of(bodies)} "</function>"')
        closer = f'"\\n" {lark.marker("</tool_call>")}'
        rests = {
            "<tool_call>": f'"\\n" {literal(_FUNCTION)} {function} {closer}',
            _FUNCTION: f"{function} ({closer})?",
        }
        call = one_of(f"{lark.marker(opener)} {rest}" for opener, rest in rests.items())
        more = f' ("\\n" {call})*' if parallel else ""
        return {opener: rest + more for opener, rest in rests.items()}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "\n".join(
            f"<tool_call>\n<function={name}>\n{self._tags.write(values)}</function>\n</tool_call>"
            for name, values in calls
        )


class Glm45(ToolFormat):
    """`<tool_call>f<arg_key>a</arg_key><arg_value>value</arg_value></tool_call>`, once per call.

    A line break follows the name, each key, each value and each call but the last.
    """

    openers = ("<tool_call>",)
    other_markers = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    escaped = (*openers, *other_markers, *THINK_TAGS, "<tool_response>", "</tool_response>")
    _tags = ParameterTags("<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>")

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from scanner.whitespace()
        tool = calls.tool((yield from scanner.run(NAME)))
        yield from self._tags.parse(tool, scanner, calls, "</tool_call>")
        yield from skip_closers(scanner, "</tool_call>")

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        gap, closer = self._tags.gap, lark.marker("</tool_call>")
        bodies = [f"{_body(lark, tool.name + gap, self._tags, tool)} {closer}" for tool in tools]
        return {"<tool_call>": repeated(lark, bodies, lark.marker(f"{gap}<tool_call>"), parallel)}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return self._tags.gap.join(
            f"<tool_call>{name}{self._tags.gap}{self._tags.write(values)}</tool_call>"
            for name, values in calls
        )


class Glm47(Glm45):
    """The same without the line breaks. Either format reads both."""

    _tags = replace(Glm45._tags, gap="")


class MinimaxM2(ToolFormat):
    """`<invoke name="f"><parameter name="a">value</parameter></invoke>`, once per call, all within
    one `<minimax:tool_call>`. A line break follows each tag but those around a value."""

    openers = ("<minimax:tool_call>",)
    other_markers = ("</minimax:tool_call>",)
    after_opener = ('<invoke name="',)
    escaped = (*openers, *other_markers, *THINK_TAGS)
    _tags = ParameterTags('<parameter name="', ('">',), "</parameter>", other_ends=("\n</invoke>",))

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from scanner.expect(*self.after_opener)
        while True:
            tool = calls.tool((yield from scanner.run(NAME)))
            yield from scanner.expect('">')
            yield from self._tags.parse(tool, scanner, calls, "</invoke>")
            yield from skip_closers(scanner, "</invoke>")
            if not (yield from scanner.token(*self.after_opener)):
                break
        yield from skip_closers(scanner, *self.other_markers)

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        bodies = [_body(lark, f'<invoke name="{t.name}">\n', self._tags, t) for t in tools]
        calls = repeated(lark, [f'{one_of(bodies)} "</invoke>\\n"'], "", parallel)
        return {self.openers[0]: f'"\\n" {calls} {lark.marker(self.other_markers[0])}'}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        invoked = (f'<invoke name="{name}">\n{self._tags.write(a)}</invoke>\n' for name, a in calls)
        return f"{self.openers[0]}\n{''.join(invoked)}{self.other_markers[0]}"


def _body(lark: LarkWriter, head: str, tags: ParameterTags, tool: Tool) -> str:
    return f"{literal(head)} {tags.grammar(lark, tool, head)}"
