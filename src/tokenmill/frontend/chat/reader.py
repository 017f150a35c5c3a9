"""Parses one choice of a chat as it grows, and fills in the parsed fields of its outputs."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import assert_never

from tokenmill.frontend.chat.parsers.events import Arguments, CallStart, Content, Event, Reasoning
from tokenmill.frontend.chat.parsers.reply import ReplyParser
from tokenmill.frontend.types.outputs import CompletionOutput, FunctionCall, ToolCall


class ReplyReader:
    def __init__(self, new_parser: Callable[[], ReplyParser], hidden: Mapping[int, str]) -> None:
        """`hidden` has the special tokens that the parser needs, but the output's text omits."""
        self._new_parser = new_parser
        self.parser = new_parser()
        self.events: list[Event] = []
        """What the latest `read` added, in the order of the text."""
        self._hidden = hidden
        self._markers: deque[tuple[int, str]] = deque()
        self._offset = 0
        self._content = self._reasoning = ""
        self._calls: list[ToolCall] = []

    def notes_any(self, token_ids: Iterable[int]) -> bool:
        return any(map(self._hidden.__contains__, token_ids))

    def note(self, token_id: int, offset: int) -> None:
        """The reply's next token, which stands at `offset` in its text.

        The engine's thread may call this during `read`, which takes from the deque's other end.
        """
        if token_id in self._hidden:
            self._markers.append((offset, self._hidden[token_id]))

    def read(self, output: CompletionOutput, *, delta: bool) -> None:
        text = self._with_markers(output.text if delta else output.text[self._offset :])
        is_last, cut = output.finish_reason is not None, output.finish_reason != "stop"
        self.events = self.parser.feed(text, last=is_last, cut=cut)
        if delta:
            self._content = self._reasoning = ""
        for event in self.events:
            match event:
                case Content():
                    self._content += event.text
                case Reasoning():
                    self._reasoning += event.text
                case CallStart():
                    self._calls.append(ToolCall(event.id, FunctionCall(event.name, "")))
                case Arguments():
                    self._calls[event.index].function.arguments += event.text
                case _:
                    assert_never(event)
        output.content, output.reasoning = self._content, self._reasoning or None
        if is_last and self._calls:
            output.tool_calls = self._calls
            if not delta:
                output.content = self._content or None

    def count_reasoning(self, token_ids: Sequence[int], decode: Callable[[int], str]) -> int:
        """How many of the reply's tokens it takes to reach the end of its reasoning."""
        parser, count = self._new_parser(), 0
        for position, token_id in enumerate(token_ids, 1):
            for event in parser.feed(decode(token_id), last=position == len(token_ids)):
                if not isinstance(event, Reasoning):
                    return count
                count = position
        return count

    def _with_markers(self, text: str) -> str:
        """Put the hidden markers back into the next piece of text."""
        end, marked = self._offset + len(text), ""
        while self._markers and self._markers[0][0] <= end:
            offset, marker = self._markers.popleft()
            size, self._offset = offset - self._offset, offset
            marked, text = marked + text[:size] + marker, text[size:]
        self._offset = end
        return marked + text
