"""`StructuredOutputsParams`: the form that a reply must have, and its Lark expression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill.config.fields import mistyped_fields
from tokenmill.config.json import JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.field_rules import STRUCTURED_RULES, screens_keywords
from tokenmill.frontend.types.reasoning import REASONING_FORMATS
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.lark import SOME_WHITESPACE, any_text_of, json_value
from tokenmill.grammar.schema import class_schema, closed_everywhere, read_schema

MAX_STRUCTURE_SIZE = 2**20
"""Characters of a schema, a pattern, a grammar, a list of choices or a list of tools."""

_PARAM = "structured_outputs"


def check_size(structure: object, param: str) -> None:
    """Refuse JSON values or text of more than about the limit, reading no further than that."""
    size, pending = 0, [structure]
    while pending and size <= MAX_STRUCTURE_SIZE:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list | tuple | dict | Mapping):
            size += 3 * len(value)  # Quotes and a comma.
            if size <= MAX_STRUCTURE_SIZE:
                pending += (*value, *value.values()) if isinstance(value, Mapping) else value
    if size > MAX_STRUCTURE_SIZE:
        raise InvalidRequestError(
            f"{param} is too large: the limit is {MAX_STRUCTURE_SIZE} characters", param
        )


def pydantic_schema(cls: type, param: str) -> JsonObject:
    try:
        return class_schema(cls)
    except ConstraintError as error:
        raise InvalidRequestError(f"{param}: {error}", param) from error


@screens_keywords(STRUCTURED_RULES)
@dataclass(frozen=True)
class StructuredOutputsParams:
    """The form that a reply must have: one of the first five fields. Public."""

    json: str | Mapping[str, object] | type | None = None
    """A JSON schema, parsed or as text. A pydantic class is replaced by its schema."""
    regex: str | None = None
    """Matches the whole reply. There are no look-arounds or back-references."""
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark with a `start` rule, or in GBNF with a `root` rule."""
    json_object: bool | None = None
    """Any JSON object."""
    disable_any_whitespace: bool = False
    """JSON on one line, with one space after each comma and colon."""
    disable_additional_properties: bool = False
    """Objects with `properties` take no other keys, unless their schema says that they do."""
    whitespace_pattern: str | None = None
    """A regular expression for what may stand between two JSON tokens."""
    reasoning_parser: str | None = None
    """How the model marks reasoning, which may come first. By default the chat template tells;
    `none` constrains the reply from its first token."""

    def __post_init__(self) -> None:
        if isinstance(self.json, type):
            object.__setattr__(self, "json", pydantic_schema(self.json, _PARAM))
        forms = (self.json, self.regex, self.choice, self.grammar)
        check_size((*forms, self.whitespace_pattern), _PARAM)
        for _, complaint in mistyped_fields(self):
            raise InvalidRequestError(f"{_PARAM}.{complaint}", _PARAM)
        kinds = (*forms, self.json_object or None)
        if sum(kind is not None for kind in kinds) != 1:
            complaint = "needs exactly one of json, regex, choice, grammar and json_object"
        elif self.choice is not None and not self.choice:
            complaint = "has an empty choice"
        elif not is_unicode("".join([self.regex or "", *(self.choice or ())])):
            complaint = "has half of a surrogate pair"
        elif self.disable_any_whitespace and self.whitespace_pattern is not None:
            complaint = "cannot have both disable_any_whitespace and whitespace_pattern"
        elif self.reasoning_parser not in (None, *REASONING_FORMATS):
            complaint = f"needs a reasoning_parser among {', '.join(REASONING_FORMATS)}"
        else:
            return
        raise InvalidRequestError(f"{_PARAM} {complaint}", _PARAM)


class ToolGrammar(StructuredOutputsParams):
    """The grammar of a chat's calls and answer. Unlike a caller's form, it includes any header
    that the model's format puts before an answer."""


def lark_expression(params: StructuredOutputsParams) -> str:
    """The form that `params` asks for, as part of a Lark rule. Raises `ConstraintError`."""
    from tokenmill.grammar.matcher import as_lark, regex_expression

    if params.regex is not None:
        return regex_expression(params.regex)
    if params.choice is not None:
        return any_text_of(params.choice)
    if params.grammar is not None:
        return f"%lark {{\n{as_lark(params.grammar)}\n}}"
    schema = read_schema({"type": "object"} if params.json is None else params.json)
    if params.disable_additional_properties:
        schema = closed_everywhere(schema)
    if params.disable_any_whitespace or params.whitespace_pattern == "":
        return json_value(schema)
    return json_value(schema, params.whitespace_pattern or SOME_WHITESPACE)


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
