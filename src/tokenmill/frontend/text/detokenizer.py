"""From token ids to text, one token at a time.

Each token stands for fixed bytes, and a reply is those bytes read as UTF-8. So a token costs one
look-up, and the text does not depend on how the tokens were grouped on their way here.
"""

import codecs
import json
import re
from collections.abc import Iterable

import tokenizers

from tokenmill.checkpoints.vocabularies.byte_level import CHARACTER_OF_BYTE

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_CHARACTER = {char: byte for byte, char in CHARACTER_OF_BYTE.items()}


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds in the middle of a text, worked out on first use.

    An id that the tokenizer lacks, as in a vocabulary padded to a round size, adds none.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder: tokenizers.decoders.Decoder | None = tokenizer.decoder
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)
        stages = _stages(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        self._byte_level = "ByteLevel" in stages
        self._byte_fallback = "ByteFallback" in stages
        self.drops_first_space = not self._byte_level and self._join(["▁a"]) == "a"
        """SentencePiece puts a space before the text when it encodes, and removes it again."""

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = data = self._decode(token_id)
        return data

    def token_of_byte(self, byte: int) -> int | None:
        """The token that stands for this byte alone, if there is one."""
        name = CHARACTER_OF_BYTE[byte] if self._byte_level else f"<0x{byte:02X}>"
        return self._tokenizer.token_to_id(name)

    def _decode(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_level:
            if token_id in self._added or not all(char in _BYTE_OF_CHARACTER for char in token):
                return token.encode()
            return bytes(_BYTE_OF_CHARACTER[char] for char in token)
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders treat the first token specially, so decode this one behind another.
        return self._join(["a", token]).removeprefix("a").encode()

    def _join(self, tokens: list[str]) -> str:
        return self._decoder.decode(tokens) if self._decoder else " ".join(tokens)


class TokenTexts(dict[int, str]):
    """Each token for display, with its leading space, and U+FFFD for part of a character."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._bytes = token_bytes

    def __missing__(self, token_id: int) -> str:
        self[token_id] = text = self._bytes[token_id].decode(errors="replace")
        return text


def _stages(decoder: object) -> set[str]:
    """The types in a decoder's JSON, nested sequences included."""
    if not isinstance(decoder, dict):
        return set()
    return {str(decoder["type"])}.union(*map(_stages, decoder.get("decoders", ())))


class Detokenizer:
    """Gives whole characters only: the start of one waits for its rest, and is dropped if the
    reply ends first. Bytes that can never be a character become U+FFFD."""

    __slots__ = ("_bytes", "_drop_space", "hidden", "pending")

    def __init__(
        self, token_bytes: TokenBytes, hidden: frozenset[int], prompt: Iterable[int] | None
    ) -> None:
        """The text continues that of `prompt`. With None, it is exactly the tokens' bytes."""
        self._bytes = token_bytes
        self._drop_space = (
            token_bytes.drops_first_space and prompt is not None and hidden.issuperset(prompt)
        )
        self.hidden = hidden
        """Tokens that add no text."""
        self.pending = b""
        """The start of a character."""

    def push(self, token_id: int) -> str:
        """The text that this token completes."""
        return "" if token_id in self.hidden else self._decode(self._bytes[token_id])

    def extend(self, token_ids: Iterable[int]) -> str:
        """`push` for each."""
        table, hidden = self._bytes, self.hidden
        return self._decode(b"".join([table[id_] for id_ in token_ids if id_ not in hidden]))

    def _decode(self, more: bytes) -> str:
        data = self.pending + more
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text
