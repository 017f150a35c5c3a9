"""The base of families whose checkpoints may also hold towers for images or sound."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.settings import Settings
from tokenmill.errors import CheckpointError
from tokenmill.models.families.llama import Llama
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import Weights

logger = logging.getLogger(__name__)

_Tower = TypeVar("_Tower", bound=Tower)


class TextHalf(Llama):
    """The text model of a multimodal checkpoint, or of one that holds that model alone."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        self.whole_config = config
        self._multimodal = "text_config" in config.values
        if self._multimodal:
            tied = self.ties_head(config)
            config = config.section("text_config").with_values({"tie_word_embeddings": tied})
            if "language_model.model" in weights:  # Its name before Transformers 4.52
                weights = replace(weights, prefix="language_model.")
        super().__init__(config, weights)

    def optional_tower(
        self, read: Callable[[Checkpoint, Settings, Settings], _Tower | None]
    ) -> _Tower | None:
        """`read` takes the whole config and the text model's.

        Fine-tunes of the text often lose a part of the tower, its tokens or its files. They run as
        text models, with a warning, unless an option shows that the operator wants images.
        """
        checkpoint, media = self.weights.checkpoint, self.weights.checkpoint.media
        if not media.is_enabled or self.whole_config.get("vision_config") is None:
            return None
        try:
            return read(checkpoint, self.whole_config, self.config)
        except CheckpointError as error:
            if media.processor_kwargs or checkpoint.projector:
                raise
            logger.warning("%s takes only text. %s", checkpoint.name, error)
            return None

    def ties_head(self, config: Settings) -> bool:
        """Whether a multimodal config ties the head to the embedding."""
        return config.flag("tie_word_embeddings", True)

    def body(self) -> Weights:
        nested = "language_model"
        if self._multimodal:
            body = self.weights.body(f"model.{nested}", nested, "model")
        else:
            body = super().body()
        # A text model that was loaded from a multimodal checkpoint is saved under the old names,
        # and many fine-tunes of Qwen3.5 were saved with this module thrice in every name.
        while nested in body:
            body = replace(body, prefix=f"{body.prefix}{nested}.")
        return body
