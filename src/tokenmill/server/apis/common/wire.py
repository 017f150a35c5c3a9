"""What all request bodies have in common."""

import functools
import logging
import secrets
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic.config import JsonDict
from pydantic_core import CoreSchema, PydanticCustomError

from tokenmill.config.json import Json
from tokenmill.frontend.types.field_rules import Rules, screen
from tokenmill.frontend.types.field_rules import refusing as refusing

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    FreeObject: TypeAlias = dict[str, Json]
else:
    # The body has just been parsed, so the values are JSON and pydantic need not walk them.
    FreeObject = dict[str, object]

TokenId = Annotated[int, Field(strict=True, ge=0)]

_MAX_LOGGED_FIELDS = 256
_logged_fields: set[str] = set()


def _allow_null(schema: JsonDict) -> None:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return
    for name, field in properties.items():
        if name not in required and isinstance(field, dict):
            notes: JsonDict = {
                key: field.pop(key) for key in ("default", "description") if key in field
            }
            field.pop("title", None)
            options = field.get("anyOf", [field])
            if isinstance(options, list) and {"type": "null"} not in options:
                properties[name] = field = {"anyOf": [*options, {"type": "null"}]}
            field.update(notes)


def _stop_at_first_fault(node: object) -> None:
    """Otherwise pydantic builds an error for each bad item of a list, and we report only one."""
    if isinstance(node, dict):
        if node.get("type") in ("list", "dict"):
            node["fail_fast"] = True
        node = [child for key, child in node.items() if key not in ("default", "metadata")]
    if isinstance(node, list | tuple):
        for child in node:
            _stop_at_first_fault(child)


class RequestModel(BaseModel):
    """An object in a request. Null means absent, and an unknown field is logged once."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        json_schema_extra=_allow_null,
    )

    refused: ClassVar[Rules] = {}
    """The rules for fields that are not declared. A subclass's are added to those of its bases."""

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields of the API that cannot change a reply here and need no log line, such as its tags."""

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        present = {name: value for name, value in data.items() if value is not None}
        known = _known_fields(cls)
        if known.issuperset(present):
            return present
        result = screen(present, known, _rules(cls))
        if result.complaints:
            first = next(iter(result.complaints))
            complaint = "; ".join(result.complaints.values()).removeprefix(f"{first} ")
            raise PydanticCustomError("refused", "{text}", {"field": first, "text": complaint})
        for note in result.notes:
            _note_once(note)
        for name in result.unknown[: max(_MAX_LOGGED_FIELDS - len(_logged_fields), 0)]:
            _log_once(name)
        # Errors look their field up in the body, so it must have the renamed ones too.
        data.update(result.kept)
        return result.kept

    def as_json(self) -> FreeObject:
        """The fields that the client sent, in the order of their declaration."""
        return self.model_dump(exclude_none=True, by_alias=True)


@functools.cache
def _known_fields(schema: type[RequestModel]) -> frozenset[str]:
    fields = schema.model_fields
    return schema.ignored.union(fields, filter(None, (field.alias for field in fields.values())))


@functools.cache
def _rules(schema: type[RequestModel]) -> Rules:
    tables: list[Rules] = [vars(base).get("refused", {}) for base in reversed(schema.__mro__)]
    return {name: rule for table in tables for name, rule in table.items()}


@functools.cache
def _note_once(note: str) -> None:
    logger.info("The request field %s", note)


def _log_once(name: str) -> None:
    name = name[:80]
    if name not in _logged_fields:
        _logged_fields.add(name)
        logger.warning("Ignoring the unknown request field %r", name)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
