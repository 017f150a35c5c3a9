"""Writes expressions in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tokenmill.config.json import JsonObject
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.patterns.syntax import escape
from tokenmill.grammar.schema import HAS_SETS, LEAD, TOOL

SOME_WHITESPACE = r"[ ]|\n[ ]{0,24}|\n\t{1,8}"
"""What may stand between two JSON tokens: a space, or one line break and its indentation."""

TAG = re.compile(r"(<[^<>]+>)")
"""What may be a control token within a longer marker."""

_ONLY_WHITESPACE = re.compile(r"([][ \t\n\r()|*+?]|\?:|\\[ nrst]|\\x(20|0[9ADad])|\{[\d,]+\})*")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def any_text_of(texts: Iterable[str]) -> str:
    """As one terminal: a rule with thousands of alternatives would be too much for the parser."""
    return f"/({'|'.join(map(escape, texts))})/"


def json_value(
    schema: JsonObject, whitespace: str | None = None, tool: str = "", lead: str = ""
) -> str:
    """Matches what `schema` accepts; without a `whitespace` pattern, laid out as by `json.dumps`.

    `tool` names the call object whose arguments these are, so that its sets bind no other tool.
    `lead` is the text before the value, and serves the same end where that is not one literal.
    Raises `ConstraintError` if the schema cannot be enforced.
    """
    from tokenmill.grammar.narrowing.rewrite import narrowed  # Slow to import.

    if whitespace is not None and not _ONLY_WHITESPACE.fullmatch(whitespace):
        raise ConstraintError("whitespace_pattern may match only spaces, tabs and line breaks")
    options: JsonObject = (
        {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        if whitespace is None
        else {"whitespace_pattern": whitespace.replace(r"\s", r"[ \t\n\r]")}
    )
    document = {**narrowed(schema), "x-guidance": options}
    if tool and HAS_SETS in document:
        document[TOOL] = tool
    if lead and HAS_SETS in document:
        document[LEAD] = lead
    return f"%json {json.dumps(document, ensure_ascii=False, allow_nan=False)}"


class LarkWriter:
    """Collects the rules of one grammar.

    A control token is not text to llguidance: it is matched by its id, and never by a pattern.
    """

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self._rules: list[str] = []

    def rule(self, expression: str, options: str = "") -> str:
        """Give an expression a name, so that it is compiled once however often it is used."""
        return self._define(f"r{len(self._rules)}", options, expression)

    def recursive_rule(self, expression: Callable[[str], str]) -> str:
        """A `rule` whose expression is made from the rule's own name."""
        index = len(self._rules)
        name = self.rule("")
        self._rules[index] = f"{name}: {expression(name)}"
        return name

    def is_token(self, text: str) -> bool:
        return text in self._control_tokens

    def marker(self, text: str) -> str:
        """`text` with its control tokens by their ids, and the rest spelled out."""
        if self.is_token(text):
            return f"<[{self._control_tokens[text]}]>"
        parts: list[str] = []
        for is_token, run in itertools.groupby(filter(None, TAG.split(text)), self.is_token):
            pieces = list(run)
            parts += map(self.marker, pieces) if is_token else [literal("".join(pieces))]
        return f"({' '.join(parts)})" if len(parts) > 1 else "".join(parts) or '""'

    def literal_through(self, text: str, marker: str) -> str:
        """`text` and then `marker`; as one literal if possible, since the lexer is greedy."""
        if self.is_token(marker):
            return f"{literal(text)} {self.marker(marker)}"
        return literal(text + marker)

    def eager_marker(self, text: str) -> str:
        """A `marker` that wins over any longer text which begins like it."""
        marker = self.marker(text)
        return self.rule(marker, "[lazy]") if marker == literal(text) else marker

    def text_without(
        self, *markers: str, not_from: Sequence[str] = (), least: int = 0, most: int | None = None
    ) -> str:
        """Any text in which no marker is spelled out, and that starts with none of `not_from`.
        It has from `least` to `most` characters."""
        count = "+" if least < 2 and most is None else f"{{{max(least, 1)},{most or ''}}}"
        return self._terminal(f"(?s:.{count})", markers, not_from) + ("" if least else "?")

    def text_through(self, marker: str, *others: str, not_from: Sequence[str] = ()) -> str:
        """Any text up to and including the first `marker`. The rest is as for `text_without`."""
        if marker in self._control_tokens:
            return f"{self.text_without(marker, *others, not_from=not_from)} {self.marker(marker)}"
        return self.rule(self._terminal(f"(?s:.*){escape(marker)}", others, not_from), "[lazy]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _terminal(self, pattern: str, without: Sequence[str], not_from: Sequence[str]) -> str:
        terminal = f"/{pattern}/"
        for lead, texts in (("(?s:.*)", without), ("", not_from)):
            if texts:
                terminal += f" & ~/{lead}({'|'.join(map(escape, texts))})(?s:.*)/"
        return self._define(f"T{len(self._rules)}", "", terminal)

    def _define(self, name: str, options: str, expression: str) -> str:
        self._rules.append(f"{name}{options}: {expression}")
        return name
