"""Gemma 4's two towers: an encoder whose patches are pooled, and Unified's, which has no blocks."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tokenmill.backends.batch import HIDDEN_STATES, MEDIA_EMBEDDINGS, ForwardBatch, Input
from tokenmill.backends.ops import NormSpec, Ops, Projection, T
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.messages.media import Media
from tokenmill.models.families.gemma4.images import Gemma4Images
from tokenmill.models.families.gemma4.vision_block import COLUMNS, ROWS, BlockReader
from tokenmill.models.towers.pixels import patch_places
from tokenmill.models.towers.tower import Tower, TowerInputs, TowerLayers
from tokenmill.models.weights import Weights

_PIXELS = "pixels"
_ENCODER: JsonObject = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "position_embedding_size": 10_240,
}
_LAYER_NORM_EPS = 1e-5
"""PyTorch's default, which Unified's norms keep."""


@dataclass(frozen=True)
class _Tower(Tower):
    images: Gemma4Images
    patches: Projection
    positions: Sequence[StoredTensor]
    """A table for columns, and one for rows."""
    eps: float
    """Of the norm before `projection`."""
    projection: Projection

    @abstractmethod
    def build_patches(self, ops: Ops[T]) -> Callable[[T, T], T]: ...

    def build_pooled(self, ops: Ops[T]) -> Callable[[T], T]:
        return lambda x: x

    @property
    def inputs(self) -> Sequence[Input]:
        return [Input(_PIXELS, "token", self.patches.weight.shape[1]), COLUMNS, ROWS]

    @property
    def widths(self) -> Mapping[str, int]:
        return {MEDIA_EMBEDDINGS: self.projection.weight.shape[0]}

    def inputs_for(self, media: Media) -> TowerInputs:
        size, merge = self.images.patch_size, self.images.merge
        rows, columns = patch_places(media.grid[0] * merge, media.grid[1] * merge, merge)
        planes = self.images.pixels.patches(media.data, size, merge).reshape(len(rows), 3, -1)
        pixels = planes.swapaxes(1, 2).reshape(len(rows), -1)  # A pixel's colours are neighbours.
        return TowerInputs({_PIXELS: pixels, COLUMNS.name: columns, ROWS.name: rows})

    def build_ends(self, ops: Ops[T]) -> TowerLayers[T]:
        patches, pooled = self.build_patches(ops), self.build_pooled(ops)
        columns, rows = map(ops.embedding, self.positions)
        norm = ops.head_norm(self.projection.weight.shape[1], self.eps)
        project, count = ops.linear(self.projection), self.images.merge**2

        def embed(batch: ForwardBatch[T]) -> T:
            given = batch.arrays
            place = ops.add(columns(given[COLUMNS.name]), rows(given[ROWS.name]))
            return ops.add(place, patches(given[_PIXELS], batch.lora_slots))

        def finish(states: Mapping[str, T], batch: ForwardBatch[T]) -> Mapping[str, T]:
            x = pooled(ops.merge_rows(states[HIDDEN_STATES], batch.logit_rows, count, "mean"))
            return {MEDIA_EMBEDDINGS: project(norm(x), batch.logit_slots)}

        return TowerLayers(embed, finish)


@dataclass(frozen=True)
class _Encoder(_Tower):
    standard: tuple[StoredTensor, StoredTensor] | None
    """The shift and the scale of the pooled patches."""

    def build_patches(self, ops: Ops[T]) -> Callable[[T, T], T]:
        return ops.linear(self.patches)

    def build_pooled(self, ops: Ops[T]) -> Callable[[T], T]:
        return ops.standardize(*self.standard) if self.standard else super().build_pooled(ops)


@dataclass(frozen=True)
class _Unified(_Tower):
    norms: tuple[NormSpec, NormSpec]
    """Before and after `patches`."""

    def build_patches(self, ops: Ops[T]) -> Callable[[T, T], T]:
        (before, after), linear = map(ops.norm, self.norms), ops.linear(self.patches)
        return lambda x, slots: after(linear(before(x), slots))


def read_tower(checkpoint: Checkpoint, config: Settings, text: Settings) -> Tower | None:
    """`config` is the whole model's, and `text` that of its text model."""
    model = Weights(checkpoint).body("model")
    if "embed_vision" not in model and not checkpoint.invent:
        return None
    if text.count("hidden_size_per_layer_input", 0, least=0):
        text.require("pad_token_id", 0)  # An image's tokens take its per-layer embeddings.
    kinds = (each.get("model_type") for each in (config, config.section("vision_config")))
    is_unified = any(str(kind).startswith("gemma4_unified") for kind in kinds)
    images = Gemma4Images.read(checkpoint, config, has_encoder=not is_unified)
    read = _read_unified if is_unified else _read_encoder
    return read(model, config.section("vision_config"), images, text.count("hidden_size"))


def _read_encoder(model: Weights, vision: Settings, images: Gemma4Images, text_width: int) -> Tower:
    vision, own = vision.with_defaults(_ENCODER), model.under("vision_tower")
    width, eps = vision.count("hidden_size"), vision.number("rms_norm_eps")
    size, used = _table_sizes(vision, "position_embedding_size", images)
    table = own.tensor("patch_embedder.position_embedding_table", 2, size, width)
    # The pooled patches are multiplied by the root of the width. What follows takes that in, since
    # the product can overflow float16.
    standard = None
    if vision.flag("standardize"):
        shift, scale = own.tensor("std_bias", width), own.tensor("std_scale", width)
        standard = views.scaled(shift, width**-0.5), views.scaled(scale, width**0.5)
    # The encoder takes `2 * x - 1` for each number `x` that the processor gives.
    pixels, reader = images.pixels, BlockReader(vision)
    halves = [deviation / 2 for deviation in pixels.deviation]
    mean = [mean + half for mean, half in zip(pixels.mean, halves, strict=True)]
    layers = range(vision.count("num_hidden_layers"))
    return _Encoder(
        [reader.block(own.under(f"encoder.layers.{index}")) for index in layers],
        final_norm=None,
        max_patches=images.max_tokens * images.merge**2,
        max_tokens=images.max_tokens,
        images=replace(images, pixels=replace(pixels, mean=mean, deviation=halves)),
        patches=own.linear("patch_embedder.input_proj", width, 3 * images.patch_size**2),
        positions=[views.rows(table, range(first, first + used)) for first in (0, size)],
        eps=eps if standard else eps / width,
        projection=model.linear("embed_vision.embedding_projection", text_width, width),
        standard=standard,
    )


def _read_unified(model: Weights, vision: Settings, images: Gemma4Images, text_width: int) -> Tower:
    own, projector = model.under("vision_embedder"), model.under("embed_vision")
    if "patch_dense" in projector:  # The names within Transformers, which trainers save.
        own, projector = projector, projector.under("multimodal_embedder")
    width, inputs = vision.count("mm_embed_dim", 3840), 3 * images.patch_size**2
    size, used = _table_sizes(
        vision.with_defaults({"mm_posemb_size": 1120}), "mm_posemb_size", images
    )
    table = own.tensor("pos_embedding", size, 2, width)
    return _Unified(
        [],
        final_norm=own.layer_norm("pos_norm", width, _LAYER_NORM_EPS),
        max_patches=images.max_tokens,
        max_tokens=images.max_tokens,
        images=images,
        patches=own.linear("patch_dense", width, inputs, bias=True),
        positions=[views.permuted_rows(table, range(axis, 2 * used, 2)) for axis in (0, 1)],
        eps=vision.number("rms_norm_eps", 1e-6),
        projection=projector.linear("embedding_projection", text_width, width),
        norms=(
            own.layer_norm("patch_ln1", inputs, _LAYER_NORM_EPS),
            own.layer_norm("patch_ln2", width, _LAYER_NORM_EPS),
        ),
    )


def _table_sizes(vision: Settings, key: str, images: Gemma4Images) -> tuple[int, int]:
    """How many positions a table has, and how many of them the longest image takes."""
    size, used = vision.count(key), images.max_tokens * images.merge
    if size < used:
        raise vision.refuse(key, f"{used} positions for a max_soft_tokens of {images.max_tokens}")
    return size, used
