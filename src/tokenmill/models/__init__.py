"""Model families, written against `Ops`.

The names here are public, for packages that add a family through the entry point group
`tokenmill.models`.
"""

from tokenmill.backends.specs import (
    AttentionSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    Projection,
    RotarySpec,
)
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.decoder import DecoderSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.encoder import EncoderSpec
from tokenmill.models.endings import Dense, HeadSpec, PoolerSpec
from tokenmill.models.experts import read_experts
from tokenmill.models.families.bert import Bert
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import ACTIVATIONS, Family
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.weights import Weights, split

__all__ = [
    "ACTIVATIONS",
    "GGUF_BLOCK",
    "AttentionSpec",
    "Bert",
    "BlockSpec",
    "DecoderSpec",
    "Dense",
    "EmbeddingSpec",
    "EncoderSpec",
    "ExpertsSpec",
    "Family",
    "GgufArchitecture",
    "GgufSettings",
    "HeadSpec",
    "Llama",
    "MlpSpec",
    "NormSpec",
    "PoolerSpec",
    "Projection",
    "Rotary",
    "RotarySpec",
    "Settings",
    "Weights",
    "read_experts",
    "read_rotary",
    "split",
    "views",
]
