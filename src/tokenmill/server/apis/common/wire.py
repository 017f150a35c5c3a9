"""What all request bodies have in common."""

import functools
import logging
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, model_validator
from pydantic.config import JsonDict
from pydantic_core import CoreSchema, PydanticCustomError

from tokenmill.config.json import Json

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


def refusing(**harmless: tuple[Json, ...]) -> Mapping[str, tuple[Json, ...]]:
    """Fields of an API that we cannot honour, each with the values that ask for nothing."""
    return harmless


class RequestModel(BaseModel):
    """An object in a request. Null means absent, and an unknown field is logged once."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_allow_null,
    )

    refused: ClassVar[Mapping[str, tuple[Json, ...]]] = refusing()

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields of the API that cannot change a reply here, such as billing tags."""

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
        for name in present.keys() - _known_fields(cls):
            if name in cls.refused:
                if present[name] not in cls.refused[name]:
                    raise PydanticCustomError("refused", "is not supported", {"field": name})
            elif len(_logged_fields) < _MAX_LOGGED_FIELDS:
                _log_once(name)
        return present

    def as_json(self) -> FreeObject:
        """The fields that the client sent, in the order of their declaration."""
        return self.model_dump(exclude_none=True, by_alias=True)


@functools.cache
def _known_fields(schema: type[RequestModel]) -> frozenset[str]:
    fields = schema.model_fields
    return schema.ignored.union(fields, filter(None, (field.alias for field in fields.values())))


def _log_once(name: str) -> None:
    name = name[:80]
    if name not in _logged_fields:
        _logged_fields.add(name)
        logger.warning("Ignoring the unknown request field %r", name)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)
