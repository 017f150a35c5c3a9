"""SigLIP's vision transformer over square images of one size. Families add its way out."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tokenmill.backends.batch import HIDDEN_STATES, MEDIA_EMBEDDINGS, ForwardBatch, Input
from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec, Ops, Projection, T
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.messages.media import Media
from tokenmill.models.blocks import Block, SequentialBlock
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.towers.pixels import Pixels, patch_places, patch_projection
from tokenmill.models.towers.tower import Tower, TowerInputs, TowerLayers
from tokenmill.models.weights import Weights

_POSITIONS = Input("patch_positions", "token")
_PIXELS = "pixels"
_GGUF_BLOCK = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def siglip_gguf_names(model: str) -> dict[str, str]:
    """For `GgufProjector.names`, where `model` is the module that `SiglipReader` gets."""
    return {
        "v.patch_embd": f"{model}.embeddings.patch_embedding",
        "v.position_embd": f"{model}.embeddings.position_embedding",
        "v.post_ln": f"{model}.post_layernorm",
        **{f"v.blk.{{}}.{a}": f"{model}.encoder.layers.{{}}.{b}" for a, b in _GGUF_BLOCK.items()},
    }


@dataclass(frozen=True)
class SiglipEmbedding:
    pixels: Pixels
    patch_size: int
    side: int
    """In patches."""
    merge: int
    """So many patches along each side become one token."""
    projection: Projection
    positions: StoredTensor


class SiglipReader:
    """`config` is a `vision_config` with its family's defaults."""

    def __init__(self, config: Settings, model: Weights) -> None:
        config.require("num_channels", 3)
        self._config, self._model = config, model
        self.width, self._heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.image_size, self._patch_size = config.count("image_size"), config.count("patch_size")
        self.side = self.image_size // self._patch_size
        if self.width % self._heads:
            raise config.refuse("num_attention_heads", f"a divisor of {self.width}")

    def embedding(self, pixels: Pixels, merge: int) -> SiglipEmbedding:
        if not self.side or self.side % merge:
            raise self._config.refuse("image_size", f"a multiple of {self._patch_size * merge}")
        own, size = self._model.under("embeddings"), self._patch_size
        projection = patch_projection(own, "patch_embedding", self.width, size, bias=True)
        positions = own.table("position_embedding", self.side**2, self.width)
        return SiglipEmbedding(pixels, size, self.side, merge, projection, positions)

    def blocks(self) -> list[Block]:
        layers = range(self._config.count("num_hidden_layers"))
        return [self._block(self._model.under(f"encoder.layers.{index}")) for index in layers]

    def final_norm(self) -> NormSpec:
        return self._norm(self._model, "post_layernorm")

    def _block(self, layer: Weights) -> Block:
        width, inner = self.width, self._config.count("intermediate_size")
        own, dim = layer.under("self_attn"), width // self._heads
        *qkv, output = (own.linear(f"{n}_proj", width, width, True) for n in ("q", "k", "v", "out"))
        spec = AttentionSpec(self._heads, self._heads, dim, dim**-0.5, causal=False)
        mlp = MlpSpec(
            gate=None,
            up=layer.linear("mlp.fc1", inner, width, bias=True),
            down=layer.linear("mlp.fc2", width, inner, bias=True),
            activation=self._config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        )
        norms = self._norm(layer, "layer_norm1"), self._norm(layer, "layer_norm2")
        return SequentialBlock(norms[0], Attention(qkv, spec, output), norms[1], Mlp(mlp))

    def _norm(self, parent: Weights, module: str) -> NormSpec:
        return parent.layer_norm(module, self.width, self._config.number("layer_norm_eps", 1e-6))


@dataclass(frozen=True)
class SiglipTower(Tower):
    embedding: SiglipEmbedding
    projection: Projection
    """Onto the text model's width."""

    @abstractmethod
    def build_merger(self, ops: Ops[T]) -> Callable[[T, ForwardBatch[T]], T]:
        """From the patches to the input of `projection`, with a row for each token."""

    @property
    def inputs(self) -> Sequence[Input]:
        return [Input(_PIXELS, "token", self.embedding.projection.weight.shape[1]), _POSITIONS]

    @property
    def widths(self) -> Mapping[str, int]:
        return {MEDIA_EMBEDDINGS: self.projection.weight.shape[0]}

    def inputs_for(self, media: Media) -> TowerInputs:
        own = self.embedding
        size, side = own.patch_size, own.side
        rows, columns = patch_places(side, side, own.merge)
        patches = own.pixels.patches(media.data[: side * size, : side * size], size, own.merge)
        return TowerInputs({_PIXELS: patches, _POSITIONS.name: rows * side + columns})

    def build_ends(self, ops: Ops[T]) -> TowerLayers[T]:
        patches = ops.linear(self.embedding.projection)
        positions = ops.embedding(self.embedding.positions)
        merge, project = self.build_merger(ops), ops.linear(self.projection)

        def embed(batch: ForwardBatch[T]) -> T:
            x = patches(batch.arrays[_PIXELS], batch.lora_slots)
            return ops.add(positions(batch.arrays[_POSITIONS.name]), x)

        def finish(states: Mapping[str, T], batch: ForwardBatch[T]) -> Mapping[str, T]:
            merged = merge(states[HIDDEN_STATES], batch)
            return {MEDIA_EMBEDDINGS: project(merged, batch.logit_slots)}

        return TowerLayers(embed, finish)
