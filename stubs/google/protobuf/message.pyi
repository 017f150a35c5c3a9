from typing import Self

class DecodeError(Exception): ...

class Message:
    @classmethod
    def FromString(cls, s: bytes) -> Self: ...
