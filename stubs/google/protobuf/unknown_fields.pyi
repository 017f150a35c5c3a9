from collections.abc import Iterator

from google.protobuf.message import Message

class UnknownField:
    field_number: int
    data: int | bytes | UnknownFieldSet

class UnknownFieldSet:
    def __init__(self, msg: Message) -> None: ...
    def __iter__(self) -> Iterator[UnknownField]: ...
