"""The frontend's logprobs in the three shapes that go over the wire."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.outputs import PositionLogprobs
from tokenmill.server.apis.chat.schema import ChatLogprobs, TokenLogprob, TopLogprob
from tokenmill.server.apis.common.openai import PromptLogprobs
from tokenmill.server.apis.completions.schema import CompletionLogprobs

_MIN_LOGPROB = -9999.0
"""OpenAI's stand-in for a probability of zero, which JSON cannot write as a logarithm."""


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: Tokenizer
    count: int
    """How many of the likeliest tokens to list; -1 means all."""
    as_ids: bool = False
    listed: Collection[int] = ()
    """Tokens to list in place of the likeliest."""

    def for_chat(
        self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs]
    ) -> ChatLogprobs:
        bytes_by_id, content = self.tokenizer.bytes_by_id, list[TokenLogprob]()
        for token_id, position in zip(token_ids, positions, strict=True):
            entries: dict[int, TopLogprob] = {}
            for other, score in position.items():
                data = bytes_by_id[other]
                entries[other] = {
                    "token": f"token_id:{other}"
                    if self.as_ids
                    else data.decode("utf-8", "replace"),
                    "logprob": _MIN_LOGPROB if score.logprob < _MIN_LOGPROB else score.logprob,
                    "bytes": list(data),
                }
            top = [entries[other] for other in self._top_tokens(position)]
            content.append({**entries[token_id], "top_logprobs": top})
        return {"content": content, "refusal": None}

    def for_completion(
        self,
        token_ids: Sequence[int],
        positions: Sequence[PositionLogprobs | None],
        offsets: list[int],
    ) -> CompletionLogprobs:
        def table(token_id: int, position: PositionLogprobs) -> dict[str, float]:
            # If two tokens have the same text, the likelier one keeps the key.
            scores: dict[str, float] = {}
            for other in (*self._top_tokens(position), token_id):
                scores.setdefault(self._key(other), max(position[other].logprob, _MIN_LOGPROB))
            return scores

        pairs = list(zip(token_ids, positions, strict=True))
        return {
            "tokens": [self._key(token_id) for token_id in token_ids],
            "token_logprobs": [
                max(at[id_].logprob, _MIN_LOGPROB) if at else None for id_, at in pairs
            ],
            "top_logprobs": [table(id_, at) if at else None for id_, at in pairs],
            "text_offset": offsets,
        }

    def for_prompt(
        self, token_ids: Sequence[int], positions: Iterable[PositionLogprobs | None]
    ) -> PromptLogprobs:
        return [
            {
                str(other): {
                    "logprob": max(position[other].logprob, _MIN_LOGPROB),
                    "rank": position[other].rank,
                    "decoded_token": position[other].decoded_token,
                }
                for other in (token_id, *self._top_tokens(position))
            }
            if position
            else None
            for token_id, position in zip(token_ids, positions, strict=True)
        ]

    def _top_tokens(self, position: PositionLogprobs) -> list[int]:
        ranked = sorted(position, key=lambda token_id: position[token_id].rank)
        if self.listed:
            return [token_id for token_id in ranked if token_id in self.listed]
        return ranked if self.count < 0 else ranked[: self.count]

    def _key(self, token_id: int) -> str:
        """Part of a character is spelt out, as OpenAI does, so that keys stay distinct."""
        if self.as_ids:
            return f"token_id:{token_id}"
        data = self.tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
