"""One step's inputs and outputs, as flat arrays. Public, for packages that add a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.sections import StepLimits

T_co = TypeVar("T_co", covariant=True)

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]
Array: TypeAlias = NDArray[np.int32 | np.float32]

NONE = -1
"""Stands for a missing value in an integer array."""

Axis = Literal["token", "span", "logit_row", "patch"]
"""What the rows of an array stand for. A patch is a row of a tower's output."""
_AXES: tuple[Axis, ...] = ("token", "span", "logit_row", "patch")


@dataclass(frozen=True)
class Input:
    """Declares an array of a batch. Backends derive their buffers and their padding from it."""

    name: str
    axis: Axis
    width: int = 0
    """A row is this many floats or, if 0, one 32-bit integer."""
    padding: int = 0
    """The integer of a row that only fills a batch up to a fixed shape."""


ROW_INPUTS = (
    Input("token_ids", "token"),
    Input("positions", "token"),
    Input("token_types", "token"),
    Input("lora_slots", "token", padding=NONE),
    Input("span_tables", "span"),
    Input("logit_rows", "logit_row"),
    Input("logit_slots", "logit_row", padding=NONE),
)
"""The fields of `ForwardBatch`, except for the span offsets and the block tables."""

USES_LONG_ROPE = Input("uses_long_rope", "token")
"""1 in a sequence that is long enough for LongRoPE's long factors, else 0."""

STATE_SOURCES = Input("state_sources", "span", padding=NONE)
"""The slot that holds the recurrent state before a span's first token, or NONE for all zeros."""

STATE_TARGETS = Input("state_targets", "token", padding=NONE)
"""The slot that gets the recurrent state after a token, or NONE.

A span's targets may include its own source. No other span of the batch reads or writes them.
"""

MEDIA_ENDS = Input("media_ends", "token")
"""For a token of an image, the position after the image's last. For text, 0."""

MROPE_POSITIONS = tuple(Input(f"mrope_{axis}", "token") for axis in ("time", "row", "column"))
"""What a token rotates by under M-RoPE, while `positions` stays its place in the cache.

Text counts up on all three. An image's tokens start where the next token of text would, and add
their row to the second and their column to the third. The text after goes on from the largest.
"""

TEXT_STARTS = Input("text_starts", "token")
"""The position of a sequence's first text token, after those of its encoder's output."""

MEDIA_ROWS = Input("media_rows", "token", padding=NONE)
"""A token's row in `MEDIA_EMBEDDINGS` and the tower's other outputs, or NONE for text."""

MEDIA_EMBEDDINGS = "media_embeddings"
"""Names the output of a tower that replaces the embeddings of placeholder tokens."""

HIDDEN_STATES = "hidden_states"
"""Names what one pipeline stage passes to the next, and a pooling model's vectors."""

DRAFT_STATES = "draft_states"
"""Names the hidden states that a draft head takes, and gives. They never leave the device."""

DRAFT_ROWS = "draft_rows"
"""Stands for the input `DRAFT_STATES` in a batch that is launched: each token's row in the text
program's latest output of that name or, as `~row` for all tokens, in the draft program's."""


@dataclass(frozen=True, init=False)
class ForwardBatch(Generic[T_co]):
    """A step's inputs by name. The tokens of all spans lie one span after another.

    Every batch has the fields below, which hold 32-bit integers. It also has the arrays that its
    program declares in `Program.inputs`.
    """

    token_ids: T_co
    """[tokens]. For a backend that overlaps steps, `~row` stands for the token in that row of the
    previous `SamplerOutput`, which may not have been read yet. A token of media has the id 0."""
    positions: T_co
    """[tokens], consecutive within a span."""
    token_types: T_co
    """[tokens], 0 or 1: which text of a pair a token is in."""
    lora_slots: T_co
    """[tokens], each token's adapter slot, or NONE. Equal within a span."""
    span_offsets: T_co
    """[spans + 1]. Span `i` is the tokens from `span_offsets[i]` to `span_offsets[i + 1]`."""
    span_tables: T_co
    """[spans], each span's row of `block_tables`."""
    block_tables: T_co
    """[groups, requests, blocks]. Position `p` lives in the block at column `p // BLOCK_SIZE`."""
    logit_rows: T_co
    """[rows], the tokens whose logits are wanted, in ascending order. There may be none."""
    logit_slots: T_co
    """[rows], the adapter slots of those tokens."""

    def __init__(self, *arrays: T_co, **named: T_co) -> None:
        if "token_slots" in named:
            named["lora_slots"] = named.pop("token_slots")
        self.__dict__.update(zip(_FIELDS, arrays, strict=False), **named)

    @property
    def arrays(self) -> Mapping[str, T_co]:
        return self.__dict__

    @property
    def token_slots(self) -> T_co:
        """Another name for `lora_slots`."""
        return self.lora_slots


_FIELDS = tuple(field.name for field in fields(ForwardBatch))


class Shape(NamedTuple):
    """The number of rows along each axis."""

    tokens: int
    spans: int
    rows: int
    patches: int = 0

    @classmethod
    def of(cls, batch: ForwardBatch[Array], inputs: Sequence[Input] = ()) -> "Shape":
        patches = [len(batch.arrays[given.name]) for given in inputs if given.axis == "patch"]
        counts = len(batch.token_ids), len(batch.span_tables), len(batch.logit_rows)
        return cls(*counts, max(patches, default=0))

    @classmethod
    def largest(cls, limits: StepLimits) -> "Shape":
        tokens, rows = limits.max_num_batched_tokens, limits.max_logit_rows
        return cls(tokens, limits.max_num_seqs, rows, limits.max_num_patches)

    def along(self, axis: Axis) -> int:
        return self[_AXES.index(axis)]


class SamplingBatch(NamedTuple):
    """What to do with each row of logits. Arrays are [rows] unless noted.

    To sample from a row, apply its edits in order, then its mask, its temperature, `min_p`, `top_k`
    and `top_p`, and take the Gumbel maximum of the rest. It is scored as the model gave it, unless
    it is sampled and `BackendConfig.logprobs_mode` says otherwise.
    """

    targets: Ints
    """The token to score, or NONE to sample one."""
    num_top: Ints
    """How many of the likeliest tokens to report, or NONE for no score at all."""
    noise_keys: NDArray[np.uint64]
    """With the token id, the only input of the Gumbel noise."""
    temperatures: Floats
    min_ps: Floats
    top_ks: Ints
    top_ps: Floats
    edit_offsets: Ints
    """[rows + 1], each row's range of the two arrays below."""
    edit_tokens: Ints
    """[edits]"""
    edit_values: Floats
    """[edits, 2], a penalty and a shift: `x` becomes `(x / penalty if x > 0 else x * penalty) +
    shift`."""
    mask_rows: Ints
    """The row of `masks` that applies, or NONE."""
    masks: NDArray[np.uint32]
    """[masks, ceil(vocabulary / 32)], a set bit for each allowed token."""
    first_timestamps: Ints = np.zeros(0, np.int32)
    """Whisper's rule, which follows the mask: if the tokens from this id on are together likelier
    than each one before, only they may be drawn. 0, or an empty array, turns it off."""


class Penalties(NamedTuple):
    """For a runner that counts each request's tokens itself, in a table with a row for each slot.

    An entry is twice the token's count in the reply, plus 1 if the prompt has it. Every token whose
    entry is not 0 gets an edit, after those of `SamplingBatch`, unless one of them has banned it:
    the repetition penalty, and with a count the shift `-(presence + count * frequency)`.
    """

    cleared: Ints
    """Slots whose rows become 0, first of all."""
    additions: Ints
    """[additions, 3]: a slot, a token, and what is added to that entry for good."""
    slots: Ints
    """[rows], or NONE for a row without penalties."""
    values: Floats
    """[rows, 3]: the repetition, presence and frequency penalties."""
    recent_offsets: Ints
    """[rows + 1], each row's range of `recent_tokens`."""
    recent_tokens: Ints
    """Counted for their row alone: drafts, and `~row` as in `ForwardBatch.token_ids`."""


class SamplerOutput(NamedTuple):
    """One row for each of a `SamplingBatch`. Logprobs are set only as far as `num_top` asks."""

    token_ids: Ints
    logprobs: Floats
    ranks: Ints
    top_ids: Ints
    """[rows, the largest `num_top`]"""
    top_logprobs: Floats

    @classmethod
    def blank(cls, draws: SamplingBatch) -> "SamplerOutput":
        rows = len(draws.targets)
        top = (rows, int(draws.num_top.max(initial=0)))
        return cls(
            np.zeros(rows, np.int32),
            np.zeros(rows, np.float32),
            np.zeros(rows, np.int32),
            np.zeros(top, np.int32),
            np.zeros(top, np.float32),
        )


class Outputs(NamedTuple):
    """What one run of a program gave, in host memory."""

    tensors: Mapping[str, Floats]
    """By the names of `Program.outputs`. If the first output was sampled, it is left out."""
    sampled: SamplerOutput | None = None


Draws = SamplingBatch
Drawn = SamplerOutput
