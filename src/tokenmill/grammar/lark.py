"""Writes expressions in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from tokenmill.config.json import JsonObject
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.patterns.syntax import escape
from tokenmill.grammar.schema import HAS_SETS, TOOL

SOME_WHITESPACE = r"[ ]|\n[ ]{0,24}|\n\t{1,8}"
"""What may stand between two JSON tokens: a space, or one line break and its indentation."""

_ONLY_WHITESPACE = re.compile(r"([][ \t\n\r()|*+?]|\?:|\\[ nrst]|\\x(20|0[9ADad])|\{[\d,]+\})*")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def any_text_of(texts: Iterable[str]) -> str:
    """As one terminal: a rule with thousands of alternatives would be too much for the parser."""
    return f"/({'|'.join(map(escape, texts))})/"


def json_value(schema: JsonObject, whitespace: str | None = None, tool: str = "") -> str:
    """Matches what `schema` accepts; without a `whitespace` pattern, laid out as by `json.dumps`.

    `tool` names the call object whose arguments these are, so that its sets bind no other tool.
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

    def marker(self, text: str) -> str:
        """`text` as its control token if there is one, else spelled out."""
        token_id = self._control_tokens.get(text)
        return literal(text) if token_id is None else f"<[{token_id}]>"

    def eager_marker(self, text: str) -> str:
        """A `marker` that wins over any longer text which begins like it."""
        marker = self.marker(text)
        return marker if text in self._control_tokens else self.rule(marker, "[lazy]")

    def text_without(self, *markers: str, not_from: Sequence[str] = ()) -> str:
        """Any text in which no marker is spelled out, and that starts with none of `not_from`."""
        return self._terminal("(?s:.+)", markers, not_from) + "?"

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
