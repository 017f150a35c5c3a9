"""Between the frontend and the engine: single sequences of token ids, and their progress."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray

from tokenmill.messages.adapter import Adapter
from tokenmill.messages.media import PlacedMedia
from tokenmill.messages.scores import TokenScore

RequestId = NewType("RequestId", int)
"""Names one sequence. An engine never sees the same id twice."""

FIRST_WEIGHT_VERSION = "default"

FinishReason = Literal["stop", "length", "error"]
"""`error`: the sequence's constraint failed or allows no further token, or replicas died."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How each token of a sequence is sampled, with every default already resolved."""

    seed: int = 0
    """From 0 to 2**64 - 1."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    first_timestamp: int = 0
    """For a sequence with a constraint. See `SamplingBatch.first_timestamps`."""

    @property
    def penalizes(self) -> bool:
        """Whether sampling depends on which tokens came before."""
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty)


class TokenListing(NamedTuple):
    """Further tokens to score at each sampled position: the `size` likeliest that are wanted."""

    size: int
    depth: int
    """How many of the likeliest tokens the sampler ranks, to look for them there."""
    token_ids: tuple[int, ...] | None = None
    """The tokens that are wanted. By default, those that the sequence's constraint allows."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to continue. The frontend has checked it against the model and the cache."""

    id: RequestId
    prompt: tuple[int, ...]
    max_tokens: int
    """Already capped by the context length. With 0 the prompt is only computed, and scored if
    `prompt_logprobs` is set. Pooling models take 0."""
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    """Tokens that end the sequence, end-of-sequence tokens included."""
    min_tokens: int = 0
    """No stop token is sampled until the reply has this many tokens."""
    logprobs: int | None = None
    """Return each sampled token's logprob, and those of this many top alternatives."""
    prompt_logprobs: int | None = None
    """The same for each prompt token after the first."""
    priority: int = 0
    cache_salt: str = ""
    """Only requests with equal salts share cached blocks."""
    adapter: Adapter | None = None
    second_text: int | None = None
    """For a cross-encoder: the position where the second text, with token type id 1, starts."""
    group: RequestId | None = None
    """Equal for all the sequences of one client request (its prompts, choices or pairs), such as
    the id of the first. They share that request's turn at seats and steps. None stands alone."""
    listing: TokenListing | None = None
    """It needs `logprobs` too."""
    reply: tuple[int, ...] = ()
    """What another replica has generated of it. The outputs go on from there."""
    media: tuple[PlacedMedia, ...] = ()
    """In the order of their positions, which lie within the prompt."""
    stream_interval: int = 1
    """Outputs between the first and the last may wait until they have this many tokens, unless
    there is a constraint. An abort loses those that wait, and they take the `weight_version` of
    the latest."""


class EngineOutput(NamedTuple):
    """What one step added to one sequence, or several steps under a `stream_interval`."""

    request_id: RequestId
    token_ids: tuple[int, ...]
    """New tokens. A stop token that ended the sequence is the last of them."""
    scores: Sequence[TokenScore]
    """One per new token if the request set `logprobs`, else empty."""
    prompt_scores: tuple[TokenScore, ...]
    """One per prompt token after the first, in the sequence's first output only."""
    num_cached_tokens: int
    """Prompt tokens that the prefix cache supplied when the sequence was first admitted."""
    finish_reason: FinishReason | None
    error: str | None = None
    """The cause, when `finish_reason` is `error`."""
    pooled: NDArray[np.float32] | None = None
    """A pooling model's vector or class logits, not normalized, in the sequence's only output. A
    model with a result for each token gives a row for each."""
    scheduled_at: float = 0.0
    """`time.monotonic()` when the sequence was first admitted."""
    retryable: bool = False
    """Whether an `error` is the server's fault, so that the same request may succeed later."""
    weight_version: str = FIRST_WEIGHT_VERSION
    """The label of the weights that computed it."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    num_running: int
    num_waiting: int
    num_free_blocks: int
    """Blocks that no request holds; cached ones among them can still be hit."""
    num_blocks: int
    num_preemptions: int
    """This field and the following ones are totals since the start."""
    prefix_cache_queries: int = 0
    """Prompt tokens that were looked up."""
    prefix_cache_hits: int = 0
    num_transferred_tokens: int = 0
    """Positions that a connector supplied. They count as hits too."""
    num_drafts: int = 0
    """Spans that verified drafted tokens."""
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_computed_prompt_tokens: int = 0
    """It grows with each chunk of a prompt, and leaves out cache hits."""
    num_replica_restarts: int = 0
    num_replicas: int = 1
    """How many are alive now."""
    num_state_slots: int = 0
    """Of a model with recurrent state."""
    num_free_state_slots: int = 0
    """Those that no request holds now; snapshots among them can still be hit."""
    num_encoded_media: int = 0
    """The passes of the model's tower, since the start."""
