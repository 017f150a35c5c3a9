"""Runs a model's tower, keeps what it gives, and feeds that to the text program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.backend import Backend, Runner
from tokenmill.backends.batch import MEDIA_ROWS, NONE, Array, Floats, ForwardBatch
from tokenmill.backends.programs import TEXT, launcher
from tokenmill.config.sections import StepLimits
from tokenmill.errors import ConfigError
from tokenmill.messages.media import Media, MediaDigest, overlapping
from tokenmill.messages.step import StepPlan
from tokenmill.models.towers.tower import Tower
from tokenmill.worker.results import Placed


@dataclass(frozen=True)
class LoadedTower:
    """It has a backend of its own, so that its scratch cache adds nothing to a block of text."""

    tower: Tower
    backend: Backend
    """It may use all of the device's free memory, so what it does not spare is what it needs."""
    free_memory: Callable[[], int]

    def limits(self, text: StepLimits) -> StepLimits:
        """A step is one piece of media, and its tokens are the patches. An image fits a prompt."""
        tower = self.tower
        tokens = min(tower.max_tokens, text.max_model_len) if tower.images else tower.max_tokens
        patches = -(-tower.max_patches * tokens // tower.max_tokens)
        return StepLimits(1, patches, tokens, patches)

    def needed_memory(self, text: StepLimits) -> int:
        """For its largest step and its scratch cache."""
        limits, free = self.limits(text), self.free_memory()
        with self.naming_cure(text):
            spare = self.backend.spare_memory(limits)
        return max(0, free - spare) + limits.table_width * self.backend.block_bytes

    def start(self, text: StepLimits) -> "TowerRunner":
        limits = self.limits(text)
        with self.naming_cure(text):
            return TowerRunner(self.tower, self.backend.start(limits, limits.table_width), limits)

    @contextmanager
    def naming_cure(self, text: StepLimits) -> Iterator[None]:
        """For a lack of memory, since a backend's advice is about text."""
        try:
            yield
        except ConfigError as error:
            if not self.tower.images:
                raise
            raise ConfigError(
                f"{error}. The vision tower needs room for an image of "
                f"{self.limits(text).max_logit_rows:,} tokens: allow less in mm_processor_kwargs "
                "(for Qwen, max_pixels), or set language_model_only=True"
            ) from error


class TowerRunner:
    def __init__(self, tower: Tower, runner: Runner, limits: StepLimits) -> None:
        self.widths = tower.widths
        self._tower, self.runner = tower, runner
        self._block_tables = np.arange(limits.table_width, dtype=np.int32).reshape(1, 1, -1)

    def encode(self, media: Media) -> Mapping[str, Floats]:
        """Each piece runs alone, so no other request can change its bits."""
        patches, tokens = media.num_patches, media.num_tokens
        given = self._tower.inputs_for(media)
        merged = patches // tokens
        batch = ForwardBatch[Array](
            token_ids=np.zeros(patches, np.int32),
            positions=np.arange(patches, dtype=np.int32),
            token_types=np.zeros(patches, np.int32),
            lora_slots=np.full(patches, NONE, np.int32),
            span_offsets=np.array([0, patches], np.int32),
            span_tables=np.zeros(1, np.int32),
            block_tables=self._block_tables,
            logit_rows=np.arange(merged - 1, merged * tokens, merged, dtype=np.int32),
            logit_slots=np.full(tokens, NONE, np.int32),
            **given.arrays,
        )
        outputs = launcher(self.runner)(TEXT, batch)().tensors
        return outputs if given.order is None else {n: t[given.order] for n, t in outputs.items()}

    def close(self) -> None:
        self.runner.close()


class MediaEmbeddings:
    """Holds what the scheduler's `EncoderCache` lists, in host memory."""

    def __init__(self, tower: TowerRunner) -> None:
        self._tower = tower
        self._none = {name: np.zeros((0, n), np.float32) for name, n in tower.widths.items()}
        self._held: dict[MediaDigest, Mapping[str, Floats]] = {}

    def follow(self, plan: StepPlan) -> None:
        for digest in plan.evictions:
            del self._held[digest]
        for media in plan.encodes:
            self._held[media.digest] = self._tower.encode(media)

    def inputs_for(self, placed: Sequence[Placed], first: int = 0) -> dict[str, Array]:
        """`MEDIA_ROWS`, and the rows of each of the tower's outputs that the spans take.

        The batch has `first` tokens of text before them.
        """
        rows = np.full(first + sum(span.end - span.start for _, span, _ in placed), NONE, np.int32)
        parts, count = [self._none], 0
        for request, span, _ in placed:
            for each in overlapping(request.media, span.start, span.end):
                start, end = max(each.start, span.start), min(each.end, span.end)
                held, taken = (
                    self._held[each.media.digest],
                    slice(start - each.start, end - each.start),
                )
                parts.append({name: tensor[taken] for name, tensor in held.items()})
                at = first + start - span.start
                rows[at : at + end - start] = np.arange(count, count + end - start)
                count += end - start
            first += span.end - span.start
        joined = {name: np.concatenate([part[name] for part in parts]) for name in self._none}
        return {MEDIA_ROWS.name: rows, **joined}

    def reset(self) -> None:
        self._held.clear()

    def close(self) -> None:
        self.reset()
        self._tower.close()
