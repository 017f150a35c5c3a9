"""Finished responses, kept in memory as JSON so that their size is known."""

import logging
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter
from pydantic_core import to_json

from tokenmill.server.apis.common.wire import new_id
from tokenmill.server.apis.responses.items import Item
from tokenmill.server.apis.responses.schema import ResponseObject
from tokenmill.server.http.errors import ApiError

logger = logging.getLogger(__name__)

_ITEM: TypeAdapter[Item] = TypeAdapter(Item)
_ENTRY_OVERHEAD = 512
"""Bytes for an entry's own object, its id and its place in the store."""


def item_key(response_id: str, index: int) -> str:
    """The end of an output item's id. It names the response, so items need no index."""
    return f"{response_id.removeprefix('resp_')}_{index}"


def encode_items(items: Iterable[Item]) -> dict[str, bytes]:
    """By their ids, for a page to start from. One that has none, or a used one, gets another."""
    encoded: dict[str, bytes] = {}
    for item in items:
        item_id = item.id if item.id and item.id not in encoded else new_id("item_")
        encoded[item_id] = to_json({**item.as_json(), "id": item_id, "status": "completed"})
    return encoded


def decode_item(data: bytes) -> Item:
    return _ITEM.validate_json(data)


@dataclass(frozen=True, slots=True)
class StoredResponse:
    body: bytes
    input: Mapping[str, bytes]
    """The whole conversation before the reply, so that it outlives the responses it continued."""
    output: Mapping[str, bytes]

    def size(self) -> int:
        parts: list[object] = [self.body]
        for items in (self.input, self.output):
            parts += [items, *items, *items.values()]
        return _ENTRY_OVERHEAD + sum(map(sys.getsizeof, parts))


class ResponseStore:
    """Past its capacity, the least recently used go. Only the event loop's thread may call it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._size = 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()

    def add(self, response: ResponseObject, input_items: Mapping[str, bytes]) -> None:
        output = {item["id"]: to_json(item) for item in response["output"]}
        stored = StoredResponse(to_json(response), input_items, output)
        if (size := stored.size()) > self.capacity:
            logger.warning("A response of %d bytes is too large for --response-store-bytes", size)
            return
        self._responses[response["id"]] = stored
        self._size += size
        while self._size > self.capacity:
            self.delete(next(iter(self._responses)))

    def get(self, response_id: str) -> StoredResponse:
        if stored := self._find(response_id):
            return stored
        raise ApiError(404, self._absence("response", response_id))

    def delete(self, response_id: str) -> None:
        self._size -= self.get(response_id).size()
        del self._responses[response_id]

    def conversation(self, response_id: str) -> list[bytes]:
        """The items that a response which continues this one starts with."""
        if stored := self._find(response_id):
            return [*stored.input.values(), *stored.output.values()]
        message = self._absence("previous response", response_id)
        raise ApiError(400, message, "previous_response_id", "previous_response_not_found")

    def output_item(self, item_id: str) -> bytes:
        key = item_id.partition("_")[2]
        stored = self._find("resp_" + key.partition("_")[0])
        if stored and item_id in stored.output:
            return stored.output[item_id]
        raise ApiError(404, self._absence("item", item_id), "input")

    def _find(self, response_id: str) -> StoredResponse | None:
        if response_id in self._responses:
            self._responses.move_to_end(response_id)
        return self._responses.get(response_id)

    def _absence(self, noun: str, id_: str) -> str:
        return (
            f"The {noun} {id_[:100]!r} was not found. Responses are kept in memory, unless store "
            f"is false, until newer ones fill --response-store-bytes ({self.capacity})"
        )
