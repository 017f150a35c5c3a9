"""SmolVLM and Idefics3: a Llama that reads an image as square tiles, and then as a thumbnail."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Ops, T
from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.checkpoints.gguf.projector import GgufProjector, Tensors, vision_config
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.messages.media import Media
from tokenmill.models.families.text_half import TextHalf
from tokenmill.models.towers.images import ProcessedImage
from tokenmill.models.towers.pixels import Pixels, digest_of, processor_settings, token_text
from tokenmill.models.towers.siglip import SiglipReader, SiglipTower, siglip_gguf_names
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_VISION: JsonObject = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_PROCESSOR: JsonObject = {"resample": 1, "image_mean": 0.5, "image_std": 0.5}
_LONGEST_EDGE = 4096
_FENCE = "<fake_token_around_image>"


@dataclass(frozen=True)
class _Tiler:
    marker: str
    placeholder_id: int
    pixels: Pixels
    longest_edge: int
    """Every image is first scaled to this, up or down."""
    splits: bool
    tile: int
    num_patches: int
    side_tokens: int

    def process(self, image: "Image", digest: bytes) -> ProcessedImage:
        tile, size = self.tile, (image.height, image.width)
        size = _with_longest(size, self.longest_edge, lambda edge: max(1, edge + edge % 2))
        if self.longest_edge > _LONGEST_EDGE:
            size = _with_longest(size, _LONGEST_EDGE, lambda edge: max(1, edge))
        image = self.pixels.resized(image, *size)
        rows = columns = 1
        if self.splits:
            size = _with_longest(size, self._in_tiles(max(size)), self._in_tiles)
            image, rows, columns = self.pixels.resized(image, *size), *(n // tile for n in size)

        run, text, tiles = self.marker * self.side_tokens**2, "", []
        if rows * columns > 1:
            whole = np.asarray(image).reshape(rows, tile, columns, tile, 3)
            for row in range(rows):
                tiles += [whole[row, :, column] for column in range(columns)]
                text += "".join(f"{_FENCE}<row_{row + 1}_col_{c + 1}>{run}" for c in range(columns))
                text += "\n\n" if row == rows - 1 else "\n"
        tiles.append(np.asarray(self.pixels.resized(image, tile, tile)))
        counts = self.num_patches, self.side_tokens**2, (self.side_tokens, self.side_tokens)
        pieces = [Media(digest_of(digest, self, i), *counts, data) for i, data in enumerate(tiles)]
        return ProcessedImage(f"{text}{_FENCE}<global-img>{run}{_FENCE}", pieces)

    def _in_tiles(self, edge: int) -> int:
        return max(1, -(-edge // self.tile)) * self.tile


def _with_longest(
    size: tuple[int, int], edge: int, adjust: Callable[[int], int]
) -> tuple[int, int]:
    """(height, width) in the same proportion. The rounding is that of the model's training."""
    height, width = size
    ratio = width / height
    return (
        (adjust(int(edge / ratio)), edge) if width >= height else (edge, adjust(int(edge * ratio)))
    )


@dataclass(frozen=True)
class _Tower(SiglipTower):
    def build_merger(self, ops: Ops[T]) -> Callable[[T, ForwardBatch[T]], T]:
        count = self.embedding.merge**2
        return lambda x, batch: ops.merge_rows(x, batch.logit_rows, count, "concat")


def _mmproj_config(settings: GgufSettings, tensors: Tensors) -> JsonObject:
    merge = settings.count("vision.projector.scale_factor")
    return {"vision_config": vision_config(settings), "scale_factor": merge}


class SmolVlm(TextHalf):
    projectors = (
        GgufProjector(
            "idefics3",
            ["llama"],
            tokens={"image_token_id": ["<image>"], "fake_image_token_id": [_FENCE]},
            names={
                **siglip_gguf_names("model.vision_model"),
                "mm.model.fc": "model.connector.modality_projection.proj",
            },
            config=_mmproj_config,
            processor=lambda settings: {
                "size": {"longest_edge": settings.get("vision.preproc_image_size")}
            },
            class_name="Idefics3ForConditionalGeneration",
        ),
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        config.section("text_config").require("model_type", "llama")
        super().__init__(config, weights)

    def ties_head(self, config: Settings) -> bool:
        return config.flag("tie_word_embeddings")

    def body(self) -> Weights:
        if self.weights.checkpoint.projector:
            return super().body()
        return self.weights.body("model.text_model", "text_model")

    def tower(self) -> Tower | None:
        checkpoint, config = self.weights.checkpoint, self.whole_config
        model = self.weights.body("model")
        if "vision_model" not in model and not checkpoint.invent:
            return None
        vision = config.section("vision_config").with_defaults(_VISION)
        siglip, merge = (
            SiglipReader(vision, model.under("vision_model")),
            config.count("scale_factor", 2),
        )
        settings = processor_settings(checkpoint, _PROCESSOR, ("size", "do_image_splitting"))
        tile, side = siglip.image_size, siglip.side
        settings.section("max_image_size").require("longest_edge", tile)
        embedding = siglip.embedding(Pixels.read(settings), merge)
        token = config.count("image_token_id", 128_257, least=0)
        tiler = _Tiler(
            token_text(checkpoint, token),
            token,
            embedding.pixels,
            settings.section("size").count("longest_edge", 4 * tile),
            settings.flag("do_image_splitting", True),
            tile,
            side**2,
            side // merge,
        )
        connector = model.under("connector.modality_projection")
        return _Tower(
            siglip.blocks(),
            siglip.final_norm(),
            max_patches=side**2,
            max_tokens=(side // merge) ** 2,
            images=tiler,
            embedding=embedding,
            projection=connector.linear("proj", self.width, siglip.width * merge**2),
        )
