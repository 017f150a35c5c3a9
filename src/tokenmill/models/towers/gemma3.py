"""Gemma 3's images: SigLIP over a square, pooled to a fixed number of tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import NormSpec, Ops, Projection, T
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.checkpoints.gguf.projector import GgufProjector, Tensors, vision_config
from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.views import minus_one
from tokenmill.config.json import JsonObject
from tokenmill.messages.media import Media
from tokenmill.models.towers.images import ProcessedImage
from tokenmill.models.towers.pixels import Pixels, digest_of, processor_settings, token_text
from tokenmill.models.towers.siglip import SiglipReader, SiglipTower, siglip_gguf_names
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_VISION: JsonObject = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_TOKENS = {"boi_token_index": 255_999, "image_token_index": 262_144, "eoi_token_index": 256_000}
_PROCESSOR: JsonObject = {"resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CROP_KEYS = (
    "pan_and_scan_min_crop_size",
    "pan_and_scan_max_num_crops",
    "pan_and_scan_min_ratio_to_activate",
)
_NORM = "multi_modal_projector.mm_soft_emb_norm.weight"
_PROJECTION = "multi_modal_projector.mm_input_projection_weight"


class _PanAndScan(NamedTuple):
    """Cuts a long image into nearly square crops."""

    least_size: int
    most_crops: int
    least_ratio: float

    def crops(self, image: "Image") -> list["Image"]:
        width, height = image.size
        long, short = max(image.size), min(image.size)
        count = min(math.floor(long / short + 0.5), long // self.least_size)
        size = -(-long // min(max(count, 2), self.most_crops))
        if long / short < self.least_ratio or min(size, short) < self.least_size:
            return []
        spans = [(start, min(start + size, long)) for start in range(0, long, size)]
        if width >= height:
            return [image.crop((start, 0, end, height)) for start, end in spans]
        return [image.crop((0, start, width, end)) for start, end in spans]


@dataclass(frozen=True)
class _Processor:
    marker: str
    placeholder_id: int
    text: str
    """Of the image, and of each crop."""
    pixels: Pixels
    pan_and_scan: _PanAndScan | None
    size: int
    num_patches: int
    side_tokens: int

    def process(self, image: "Image", digest: bytes) -> ProcessedImage:
        crops = self.pan_and_scan.crops(image) if self.pan_and_scan else []
        counts = self.num_patches, self.side_tokens**2, (self.side_tokens, self.side_tokens)
        squares = (self.pixels.resized(each, self.size, self.size) for each in (image, *crops))
        pieces = [
            Media(digest_of(digest, self, index), *counts, np.asarray(square))
            for index, square in enumerate(squares)
        ]
        if not crops:
            return ProcessedImage(self.text, pieces)
        # The model was trained with these words.
        lead = f"Here is the original image {self.text} and here are some crops to help you see"
        return ProcessedImage(f"{lead} better" + f" {self.text}" * len(crops), pieces)


@dataclass(frozen=True)
class _Tower(SiglipTower):
    pooled_norm: NormSpec

    is_optional: ClassVar[bool] = True
    """Earlier releases ran these checkpoints as text models, and what started then must start."""

    def build_merger(self, ops: Ops[T]) -> Callable[[T, ForwardBatch[T]], T]:
        count, norm = self.embedding.merge**2, ops.norm(self.pooled_norm)
        return lambda x, batch: norm(ops.merge_rows(x, batch.logit_rows, count, "mean"))


def read_tower(checkpoint: Checkpoint, config: Settings, text: Settings) -> Tower | None:
    """`config` is the whole model's, and `text` that of its text model."""
    model = Weights(checkpoint)
    if "model.vision_tower" in model:
        model = model.under("model")
    elif "vision_tower" not in model and not checkpoint.invent:
        return None
    own, vision = (
        model.under("vision_tower"),
        config.section("vision_config").with_defaults(_VISION),
    )
    # Transformers 5 dropped this level from the names.
    siglip = SiglipReader(vision, own.under("vision_model") if "vision_model" in own else own)
    num_tokens = config.count("mm_tokens_per_image", 256)
    side_tokens = math.isqrt(num_tokens)
    if side_tokens**2 != num_tokens or siglip.side % side_tokens:
        raise config.refuse("mm_tokens_per_image", f"the square of a divisor of {siglip.side}")

    settings = processor_settings(checkpoint, _PROCESSOR, ("do_pan_and_scan", *_CROP_KEYS))
    size = siglip.image_size
    settings.require("size", {"height": size, "width": size}, size)
    embedding = siglip.embedding(Pixels.read(settings), siglip.side // side_tokens)
    config = config.with_aliases({key.replace("index", "id"): key for key in _TOKENS})
    ids = [config.count(key, default, least=0) for key, default in _TOKENS.items()]
    if ids[1] >= text.count("vocab_size"):  # Its embedding is replaced, so any token will do.
        ids[1] = 0
    start, placeholder, end = (token_text(checkpoint, token) for token in ids)
    processor = _Processor(
        start,
        ids[1],
        f"\n\n{start}{placeholder * num_tokens}{end}\n\n",
        embedding.pixels,
        _read_pan_and_scan(settings),
        size,
        siglip.side**2,
        side_tokens,
    )
    projection = model.tensor(_PROJECTION, siglip.width, text.count("hidden_size"))
    gains = views.plus_one(model.tensor(_NORM, siglip.width))
    return _Tower(
        siglip.blocks(),
        siglip.final_norm(),
        max_patches=siglip.side**2,
        max_tokens=num_tokens,
        images=processor,
        embedding=embedding,
        projection=Projection(views.transposed(projection)),
        pooled_norm=NormSpec(gains, vision.number("layer_norm_eps", 1e-6)),
    )


def _read_pan_and_scan(settings: Settings) -> _PanAndScan | None:
    if not settings.flag("do_pan_and_scan"):
        return None
    size, crops, ratio = _CROP_KEYS
    return _PanAndScan(
        settings.count(size, 256), settings.count(crops, 4), settings.number(ratio, 1.2)
    )


def _mmproj_config(settings: GgufSettings, tensors: Tensors) -> JsonObject:
    side = settings.count("vision.image_size") // settings.count("vision.patch_size")
    side_tokens = side // settings.count("vision.projector.scale_factor", 4)
    return {"vision_config": vision_config(settings), "mm_tokens_per_image": side_tokens**2}


PROJECTOR = GgufProjector(
    "gemma3",
    ["gemma3"],
    tokens={
        "boi_token_index": ["<start_of_image>"],
        "eoi_token_index": ["<end_of_image>"],
        # Many files end their vocabulary just before the usual placeholder.
        "image_token_index": ["<image_soft_token>", "<pad>"],
    },
    names={
        **siglip_gguf_names("vision_tower"),
        "mm.soft_emb_norm.weight": _NORM,
        "mm.input_projection.weight": _PROJECTION,
    },
    config=_mmproj_config,
    restore=lambda tensors: {**tensors, _NORM: minus_one(tensors[_NORM])},
)
