"""The sequences of one client request, and the limits on what they may ask for together."""

import dataclasses
import threading

from tokenmill.errors import InvalidRequestError
from tokenmill.messages.request import EngineRequest, RequestId


class SequenceGroup:
    """Counts the most tokens and logprobs that a request of `size` sequences can come to hold.

    A lone sequence's reply does not count: clients ask for the whole context there, and it grows
    by only a token a step. Safe to use from several threads.
    """

    def __init__(self, id_: RequestId, size: int, max_tokens: int, max_logprobs: int) -> None:
        self._id = id_
        self._size = size
        self._max_tokens, self._max_logprobs = max_tokens, max_logprobs
        self._sequences = self._tokens = self._logprobs = 0
        self._lock = threading.Lock()

    def add(
        self, sequence: EngineRequest, n: int = 1, *, open_ended: bool = False
    ) -> EngineRequest:
        """Count `n` choices like `sequence`, and return it as a member of this group.

        An `open_ended` one gave no `max_tokens`. Its reply gets an equal share of the tokens,
        however long its prompt is, and what its prompt leaves of a share of the logprobs.
        Raises `InvalidRequestError` if the request has passed a limit.
        """
        prompt, reply = len(sequence.prompt), sequence.max_tokens
        # Echoed, the prompt's logprobs are repeated in every choice.
        prompt_logprobs = prompt * _per_token(sequence.prompt_logprobs)
        per_token = _per_token(sequence.logprobs)
        if sequence.listing and sequence.listing.token_ids:
            per_token += sequence.listing.size
        prompt += len(sequence.cache_salt)  # It is hashed for every sequence, like a prompt.
        with self._lock:
            self._sequences += n
            size = max(self._size, self._sequences)
            if open_ended and size > 1:
                share = self._max_tokens // size
                if per_token:
                    share = min(share, (self._max_logprobs // size - prompt_logprobs) // per_token)
                reply = min(reply, max(share, sequence.min_tokens, 1))
            counted = reply if size > 1 else 0
            self._tokens += n * (
                prompt + (min(counted, sequence.min_tokens) if open_ended else counted)
            )
            self._logprobs += n * (prompt_logprobs + counted * per_token)
            self._check(size)
        return dataclasses.replace(sequence, max_tokens=reply, group=self._id)

    def _check(self, size: int) -> None:
        for noun, count, limit in (
            ("tokens", self._tokens, self._max_tokens),
            ("logprobs", self._logprobs, self._max_logprobs),
        ):
            if count > limit:
                more = "more than " if self._sequences < size else ""
                raise InvalidRequestError(
                    f"this request can reach {more}{count} {noun} in its prompts and replies (its "
                    f"inputs times n are {size}), but max_request_{noun} allows {limit}; split it, "
                    "or ask for fewer"
                )


def _per_token(alternatives: int | None) -> int:
    return 0 if alternatives is None else 1 + alternatives
