"""Which further tokens a sequence needs scored: its `logprob_token_ids`, or a beam's candidates."""

from collections.abc import Collection

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.prompts import checked_token_ids
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.messages.request import TokenListing

_MAX_LISTED = 256
"""As in vLLM. A larger `max_logprobs` lifts it."""
_MAX_STOP_CANDIDATES = 64
"""A beam is assumed to have no more stop tokens than this among its likeliest tokens."""


def token_listing(
    params: SamplingParams, stop_token_ids: Collection[int], vocab_size: int, max_logprobs: int
) -> TokenListing | None:
    if params.use_beam_search:
        if params.n > max_logprobs:
            raise InvalidRequestError(
                f"n, the width of a beam search, is {params.n}, but max_logprobs allows at most "
                f"{max_logprobs}",
                "n",
            )
        # So many that `n` of them are not stop tokens, and can go on.
        return TokenListing(params.n + min(len(stop_token_ids), _MAX_STOP_CANDIDATES), vocab_size)
    if not params.logprob_token_ids:
        return None
    ids = set(checked_token_ids(params.logprob_token_ids, vocab_size, "logprob_token_ids"))
    if len(ids) > (most := max(_MAX_LISTED, max_logprobs)):
        raise InvalidRequestError(
            f"logprob_token_ids takes at most {most} ids, got {len(ids)}; raise max_logprobs",
            "logprob_token_ids",
        )
    return TokenListing(len(ids), vocab_size, tuple(sorted(ids)))
