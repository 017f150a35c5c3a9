"""What a model family is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tokenmill.backends.ops import Activation
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture
from tokenmill.checkpoints.gguf.projector import GgufProjector
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError
from tokenmill.models.draft_head import DraftHeadSpec
from tokenmill.models.heads import Dense, HeadSpec, PoolerSpec
from tokenmill.models.stack import DecoderSpec, EncoderSpec
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import Weights

ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "tanh": "tanh",
}
"""By their names in a config."""


class Family(ABC):
    """Reads a config and names tensors. It raises `CheckpointError`.

    It reads a weight only to check it, as a stored head is compared with a tied embedding.
    """

    defaults: ClassVar[JsonObject] = {}
    """The values of the keys that a config leaves out."""
    gguf: ClassVar[GgufArchitecture | None] = None
    """How its GGUF files are read. It applies to the class that sets it, not to subclasses."""
    needs_tower: ClassVar[bool] = False
    """Whether its decoder cannot run alone, so that options which leave a tower out do not."""
    projectors: ClassVar[Sequence[GgufProjector]] = ()
    """Likewise, how the mmproj files with its towers are read."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        self.config = config.with_defaults(self.defaults)
        self.weights = weights

    @abstractmethod
    def stack(self) -> DecoderSpec | EncoderSpec: ...

    def head(self, embedding: StoredTensor) -> HeadSpec:
        """The output head of a decoder that generates."""
        weight, tied = embedding, self.config.flag("tie_word_embeddings")
        if not tied or "lm_head" in self.weights:
            stored = self.weights.table("lm_head", *embedding.shape)
            # As in Transformers, a stored head that differs from the embedding unties them.
            weight = embedding if tied and views.are_equal(stored, embedding) else stored
        return HeadSpec(self.weights.projection("lm_head", weight))

    def tower(self) -> Tower | None:
        """What encodes a decoder's images or sound. None if the checkpoint was saved without it."""
        return None

    def mtp_head(self, embedding: StoredTensor, head: HeadSpec) -> DraftHeadSpec:
        """The multi-token prediction layer that the checkpoint ships with."""
        raise CheckpointError(
            f"{self.weights.checkpoint.name} has no multi-token prediction head: its family, "
            f"{type(self).__name__}, defines none. Use another method in speculative_config."
        )

    def mtp_weights(self, module: str, tensor: str) -> Weights:
        """The head's module, which has this tensor unless the checkpoint was saved without it."""
        weights = self.weights.under(module)
        if tensor not in weights and not weights.checkpoint.invent:
            raise CheckpointError(
                f"{weights.checkpoint.name} has no multi-token prediction head: the tensor "
                f"{weights.prefix + tensor!r} is missing. Fine-tuned and quantized copies often "
                "leave it out. Use the original, or another method in speculative_config."
            )
        return weights

    def own_code(self) -> Json:
        """The class that the checkpoint brings to embed with, unless this family computes that."""
        checkpoint = self.weights.checkpoint
        return Settings(checkpoint.name, checkpoint.config).section("auto_map").get("AutoModel")

    def classifier(self, width: int, num_labels: int) -> PoolerSpec:
        """The output head of a `ForSequenceClassification` model."""
        return PoolerSpec("last", [Dense(self.weights.linear("score", num_labels, width))])

    def token_classifier(self, width: int, num_labels: int) -> Sequence[Dense]:
        """The output head of a `ForTokenClassification` model."""
        bias = self.config.flag("token_classification_bias", True)
        return [Dense(self.weights.linear("score", num_labels, width, bias))]

    def token_table(self, body: Weights, module: str, width: int) -> StoredTensor:
        """A writer keeps one name of a tied tensor, and safetensors' own keeps the head's."""
        tied = self.config.flag("tie_word_embeddings")
        if tied and module not in body and "lm_head" in self.weights:
            body, module = self.weights, "lm_head"
        return body.table(module, self.config.count("vocab_size"), width)


class Encoder(Family):
    """What the families of encoders have in common."""

    def width_and_heads(self, width_key: str, heads_key: str) -> tuple[int, int]:
        """By default, those of BERT's base model."""
        width, heads = self.config.count(width_key, 768), self.config.count(heads_key, 12)
        if width % heads:
            raise self.config.refuse(heads_key, f"a divisor of {width}")
        return width, heads

    def token_classifier(self, width: int, num_labels: int) -> Sequence[Dense]:
        return [Dense(self.weights.linear("classifier", num_labels, width, bias=True))]
