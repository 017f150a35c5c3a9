"""Changes a running worker's weights, and lends its memory to other programs."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

from tokenmill.backends.backend import ChecksWeights, LiveRunner, Runner
from tokenmill.checkpoints import Checkpoint, StoredTensor, views
from tokenmill.config.choices import MemoryPart
from tokenmill.config.sections import ModelSource, Shard, WorkerConfig
from tokenmill.errors import CheckpointError
from tokenmill.messages.control import Sleep, UnfitWeightsError, UnsupportedError, UpdateWeights
from tokenmill.messages.transfer import BlockHash, Transfer
from tokenmill.models.spec import Borrowed, ModelSpec, all_tensors, ties_head

if TYPE_CHECKING:
    from tokenmill.models.updates.layout import Layout


class LiveWorker:
    def __init__(
        self,
        config: WorkerConfig,
        shard: Shard,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        runners: Sequence[Runner],
        draft: tuple[Runner, ModelSpec] | None,
    ) -> None:
        """`runners` hold the model's own weights: its share of the layers, and any tower."""
        self._config, self._shard, self._checkpoint, self._spec = config, shard, checkpoint, spec
        self._runners, self._draft = runners, draft
        self._files: Checkpoint | None = None
        """The checkpoint of the latest update that had one."""
        self._salt = b""
        self._has_lost_weights = False

    def salted(self, transfers: Sequence[Transfer]) -> Sequence[Transfer]:
        """A connector's namespace names the first weights, so later ones go into each hash."""
        if not self._salt:
            return transfers

        def salt(block: BlockHash) -> BlockHash:
            return BlockHash(hashlib.sha256(self._salt + block).digest()[: len(block)])

        return [each._replace(hashes=tuple(map(salt, each.hashes))) for each in transfers]

    def update(self, message: UpdateWeights) -> None:
        from tokenmill.models.updates.layout import open_weights

        runners, layout, files = [self._live(each) for each in self._runners], self._layout, None
        if isinstance(message.weights, ModelSource):
            files = open_weights(message.weights)
            tensors = layout.tensors_of(files)
        else:
            tensors = {name: views.in_memory(name, each) for name, each in message.weights.items()}
        given = {key: found[0] for key, found in layout.names.match(tensors).by_key.items()}
        has_modules = layout.takes_modules(files)
        sources = {
            name: tensor
            for name, (tensor, keys) in layout.derive(given, self._shard, files).items()
            if keys & given.keys() or (has_modules and not keys)
        }
        if strangers := sources.keys() - self._names:
            raise CheckpointError(f"the new weights need a tensor {min(strangers)!r} to be held")
        self._check_types(sources)
        self._files, self._salt = files or self._files, message.salt
        has_files = (self._files or self._checkpoint).is_unchanged()
        for runner in runners:
            runner.update_weights(sources, are_borrowed=files is None, has_files=has_files)
        if files and not files.is_unchanged():
            raise CheckpointError(f"the files of {files.name} changed while they were read")

    def _check_types(self, sources: Mapping[str, StoredTensor]) -> None:
        try:
            for runner in self._runners:
                if isinstance(runner, ChecksWeights):
                    runner.check_weights(sources)
        except CheckpointError as error:
            if self._shard != Shard():  # Another stage or rank may have taken its share.
                raise
            raise UnfitWeightsError(str(error)) from None

    def sleep(self, message: Sleep) -> None:
        draft = [self._draft[0]] if self._draft else []
        runners = [self._live(each) for each in (*self._runners, *draft)]
        for part in get_args(MemoryPart):
            for runner in runners:
                if part in message.parts:
                    runner.release(part, message.keeps_weights)
                else:
                    runner.restore(part)
        if "weights" in message.parts:
            self._has_lost_weights |= not message.keeps_weights
        elif self._has_lost_weights:
            self._reload_the_rest()
            self._has_lost_weights = False

    def _reload_the_rest(self) -> None:
        """Read from their files the weights that no trainer has, such as those that draft."""
        layout = self._layout
        rest = {
            name: tensor
            for name, (tensor, keys) in layout.derive({}, self._shard, self._files).items()
            if not keys & layout.needed and len(tensor.shape) > 1
        }
        for runner in self._runners:
            self._live(runner).update_weights(rest, are_borrowed=False)
        if self._draft:
            runner, spec = self._draft
            self._live(runner).update_weights(_whole(spec), are_borrowed=False)

    @functools.cached_property
    def _layout(self) -> "Layout":
        from tokenmill.models.updates.layout import Layout

        source = self._config.source
        if isinstance(self._spec, Borrowed):
            source = replace(source, model_impl="transformers")
        return Layout(self._checkpoint, source, self._config.speculation, ties_head(self._spec))

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        if isinstance(self._spec, Borrowed):
            return frozenset(self._spec.updatable)
        return frozenset(tensor.name for tensor in all_tensors(self._spec, self._shard))

    def _live(self, runner: Runner) -> LiveRunner:
        if not isinstance(runner, LiveRunner):
            raise UnsupportedError(
                f"the plug-in for device={self._config.device!r} can neither change its weights "
                "nor sleep"
            )
        return runner


def _whole(spec: ModelSpec) -> dict[str, StoredTensor]:
    if isinstance(spec, Borrowed):
        return dict(spec.convert(None))
    return {tensor.name: tensor for tensor in spec.tensors(Shard())}
