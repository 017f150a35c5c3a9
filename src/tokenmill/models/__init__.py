"""Model families, written against `Ops`.

The names here are public, for packages that add a family through the entry point group
`tokenmill.models`.
"""

import importlib
from typing import TYPE_CHECKING

from tokenmill.backends.batch import STATE_SOURCES, STATE_TARGETS, USES_LONG_ROPE, Input
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    CacheSpec,
    ClampedSwiglu,
    ExpertsSpec,
    MixtureSpec,
    MlpSpec,
    NormSpec,
    Ops,
    Projection,
    RecurrenceSpec,
    RotarySpec,
    RouterSpec,
    SigmoidScores,
)
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.sections import Shard
from tokenmill.models.blocks import (
    Block,
    BlockBuilder,
    BlockSpec,
    FeedForwardBlock,
    MixerBlock,
    SequentialBlock,
    Stream,
    feed_forward,
)
from tokenmill.models.draft_head import DraftHeadSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import ACTIVATIONS, Family
from tokenmill.models.feedforward.experts import Experts, read_experts
from tokenmill.models.feedforward.layouts import read_expert_mlps, read_mlp
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.feedforward.routers import read_grouped_router, read_router
from tokenmill.models.heads import Dense, HeadSpec, PoolerSpec
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import (
    FeedForward,
    Mixer,
    MixerLayers,
    PagedCache,
    RecurrentState,
    Rotaries,
    Step,
)
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.stack import DecoderSpec, EncoderSpec
from tokenmill.models.weights import Weights, permute_outputs, split, split_interleaved

if TYPE_CHECKING:
    from tokenmill.models.families.bert import Bert
    from tokenmill.models.mixers.mamba import Mamba
    from tokenmill.models.mixers.recurrence import Recurrence, read_taps
else:
    # Every start imports this package, and few models need these.
    _HOMES = {
        "Bert": "families.bert",
        "Mamba": "mixers.mamba",
        "Recurrence": "mixers.recurrence",
        "read_taps": "mixers.recurrence",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ACTIVATIONS",
    "GGUF_BLOCK",
    "STATE_SOURCES",
    "STATE_TARGETS",
    "USES_LONG_ROPE",
    "Attention",
    "AttentionSpec",
    "Bert",
    "Block",
    "BlockBuilder",
    "BlockSpec",
    "CachePlace",
    "CacheSpec",
    "ClampedSwiglu",
    "DecoderSpec",
    "Dense",
    "DraftHeadSpec",
    "EmbeddingSpec",
    "EncoderSpec",
    "Experts",
    "ExpertsSpec",
    "Family",
    "FeedForward",
    "FeedForwardBlock",
    "GgufArchitecture",
    "GgufSettings",
    "HeadSpec",
    "Input",
    "Llama",
    "Mamba",
    "Mixer",
    "MixerBlock",
    "MixerLayers",
    "MixtureSpec",
    "Mlp",
    "MlpSpec",
    "NormSpec",
    "Ops",
    "PagedCache",
    "PoolerSpec",
    "Projection",
    "Recurrence",
    "RecurrenceSpec",
    "RecurrentState",
    "Rotaries",
    "Rotary",
    "RotarySpec",
    "RouterSpec",
    "SequentialBlock",
    "Settings",
    "Shard",
    "SigmoidScores",
    "Step",
    "Stream",
    "Weights",
    "feed_forward",
    "permute_outputs",
    "read_expert_mlps",
    "read_experts",
    "read_grouped_router",
    "read_mlp",
    "read_rotary",
    "read_router",
    "read_taps",
    "split",
    "split_interleaved",
    "views",
]
