"""SentencePiece's model file: a protocol buffer, with the fields of `sentencepiece_model.proto`.

The `sentencepiece` package has classes for it, but they need one particular protobuf release.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeVar

from tokenmill.errors import CheckpointError
from tokenmill.files import open_file

_Value = TypeVar("_Value", int, bytes)

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_UNIGRAM, _BPE = 1, 2


class TokenType(IntEnum):
    """GGUF uses the same numbers, for every kind of vocabulary."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class Piece(NamedTuple):
    text: str
    score: float
    type: int


@dataclass(frozen=True)
class SpmModel:
    pieces: Sequence[Piece]
    is_unigram: bool
    """If not, it is BPE."""
    byte_fallback: bool
    unk_id: int
    precompiled_charsmap: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool

    def texts(self, *types: TokenType) -> list[str]:
        return [piece.text for piece in self.pieces if piece.type in types]


def read_spm(path: Path) -> SpmModel:
    from google.protobuf.message import DecodeError

    with open_file(path) as file:
        data = file.readall()
    try:
        return _model(data)
    except (DecodeError, ValueError, struct.error) as error:
        raise CheckpointError(
            f"{path} is damaged, or is not a SentencePiece model of the BPE or unigram kind."
        ) from error


def _model(data: bytes) -> SpmModel:
    parts = [(number, dict(_fields(part))) for number, part in _fields(data) if type(part) is bytes]
    pieces = [_piece(fields) for number, fields in parts if number == _PIECE]
    sections = dict(parts)
    if _NORMALIZER not in sections:
        raise ValueError("the file was cut before its last section")
    if len({piece.text for piece in pieces}) < len(pieces):
        raise ValueError("it lists a piece twice")
    trainer, normalizer = sections.get(_TRAINER, {}), sections[_NORMALIZER]
    model_type = _get(trainer, 3, _UNIGRAM)
    if model_type not in (_UNIGRAM, _BPE):
        raise ValueError(f"its model_type is {model_type}")
    return SpmModel(
        pieces,
        is_unigram=model_type == _UNIGRAM,
        byte_fallback=bool(_get(trainer, 35, 0)),
        unk_id=[piece.type for piece in pieces].index(TokenType.UNKNOWN),
        precompiled_charsmap=_get(normalizer, 2, b""),
        add_dummy_prefix=bool(_get(normalizer, 3, 1)),
        remove_extra_whitespaces=bool(_get(normalizer, 4, 1)),
    )


def _piece(fields: Mapping[int, object]) -> Piece:
    (score,) = struct.unpack("f", struct.pack("I", _get(fields, 2, 0)))
    return Piece(_get(fields, 1, b"").decode(), score, _get(fields, 3, int(TokenType.NORMAL)))


def _fields(message: bytes) -> Iterator[tuple[int, object]]:
    """Each field's number and raw value. To an empty message type, every field is unknown."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    return (
        (field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(message))
    )


def _get(fields: Mapping[int, object], number: int, default: _Value) -> _Value:
    value = fields.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"field {number} has the wrong type")
    return value
