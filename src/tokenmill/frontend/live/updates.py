"""Checks an update against the model before any worker sees it, and names the new weights."""

import functools
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_128_digest

from tokenmill.backends.weights import check_replacement
from tokenmill.checkpoints import Checkpoint, StoredTensor, views
from tokenmill.checkpoints.digest import watching
from tokenmill.checkpoints.safetensors import read_entries
from tokenmill.checkpoints.weight_files import check_numbers
from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import EngineConfig
from tokenmill.config.speculation import read_speculation
from tokenmill.engine.options import model_source
from tokenmill.errors import CheckpointError
from tokenmill.frontend.live.arrays import NamedTensors, host_arrays
from tokenmill.messages.control import UpdateWeights
from tokenmill.models.updates.layout import Layout, open_weights
from tokenmill.models.updates.names import Matches

Weights: TypeAlias = NamedTensors | str | os.PathLike[str]


class Update(NamedTuple):
    message: UpdateWeights
    keys: frozenset[str]
    """The checkpoint's names of what it replaces."""
    contents: Mapping[str, bytes]
    """With a KV connector: digests of all that has replaced the first weights, after this too."""


class UpdateChecker:
    def __init__(self, args: EngineArgs, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self._args, self._checkpoint, self._config = args, checkpoint, config
        impl = "transformers" if config.numerics.library else args.model_impl
        self._source = model_source(replace(args, model_impl=impl))

    @functools.cached_property
    def layout(self) -> Layout:
        speculation = read_speculation(self._args.speculative_config)
        return Layout(self._checkpoint, self._source, speculation, self._config.model.ties_head)

    def check(
        self, weights: Weights, revision: str | None, contents: Mapping[str, bytes]
    ) -> Update:
        """`contents` are those of the latest update. Raises `CheckpointError`."""
        if isinstance(weights, str | os.PathLike):
            if not (name := os.fspath(weights)).endswith(".safetensors"):
                return self._from_files(name, revision)
            weights = _read_file(name)
        if revision is not None:
            raise CheckpointError("revision needs a checkpoint's name, and not tensors")
        # Replicas keep the arrays, for one that restarts.
        arrays = host_arrays(weights, copies=self._args.data_parallel_size > 1)
        if not arrays:
            raise CheckpointError("the update has no tensors; a generator can be used only once")
        layout = self.layout
        matches = layout.names.match({n: views.in_memory(n, each) for n, each in arrays.items()})
        for name in (name for name in arrays if name not in matches.keys_of):
            raise layout.names.unknown(name)
        keys = self._check_matches(matches)
        arrays = {n: each for n, each in arrays.items() if keys.intersection(matches.keys_of[n])}
        for name, values in arrays.items():
            check_numbers("The update", name, values)
        is_whole = layout.needed <= keys
        if self._args.kv_transfer_config:
            contents = {**contents, **{key: _digest(matches.by_key[key][0]) for key in keys}}
        lasting = frozenset(n for n in arrays if layout.needed.isdisjoint(matches.keys_of[n]))
        message = UpdateWeights(arrays, secrets.token_hex(), _salt(contents), is_whole, lasting)
        return Update(message, keys, contents)

    def _from_files(self, model: str, revision: str | None) -> Update:
        path, asked = os.path.expanduser(model), self._source.load_format  # noqa: PTH111
        source = replace(
            self._source,
            # Workers in other processes have not followed a change of directory.
            model=str(Path(path).absolute()) if os.path.exists(path) else model,  # noqa: PTH110
            revision=revision,
            load_format="auto" if asked == "dummy" else asked,
        )
        checkpoint, layout = open_weights(source), self.layout
        layout.check_same_model(checkpoint)
        matches = layout.names.match(layout.tensors_of(checkpoint))
        keys = self._check_matches(matches)
        if lacking := layout.needed - keys:
            raise CheckpointError(f"{checkpoint.name} lacks the tensor {min(lacking)!r}")
        contents = {}
        if self._args.kv_transfer_config:
            tower = checkpoint.projector.digest() if checkpoint.projector else ""
            contents[""] = (checkpoint.digest() + tower).encode()
        lasting = keys - layout.needed | (
            {"modules"} if layout.takes_modules(checkpoint) else set()
        )
        message = UpdateWeights(source, checkpoint.identity, _salt(contents), True, lasting)
        return Update(message, keys, contents)

    def _check_matches(self, matches: Matches) -> frozenset[str]:
        """Returns the keys that the model holds. It has no use for others, as for a lost tower."""
        layout, quantization = self.layout, self._config.numerics.quantization
        keys = layout.held.intersection(matches.by_key)
        for key in sorted(keys):
            first, *others = matches.by_key[key]
            check_replacement(first.name, layout.stored[key], first, quantization)
            for other in (other for other in others if not _are_same(first, other)):
                raise CheckpointError(
                    f"{first.name!r} and {other.name!r} differ, but are one tensor in this model"
                )
        return keys


def _read_file(name: str) -> NamedTensors:
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113  A pipe would block every later verb.
        raise CheckpointError(f"{name[:200]!r} is not a file")
    is_unchanged = watching([path])
    arrays = {key: entry.read() for key, entry in read_entries(path, may_map=False).items()}
    if not is_unchanged():
        raise CheckpointError(f"{path} changed while it was read")
    return arrays


def _are_same(first: StoredTensor, second: StoredTensor) -> bool:
    a, b = first.read(), second.read()
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype == b.dtype:
        return a.__array_interface__ == b.__array_interface__ or views.are_equal(first, second)
    return np.array_equal(first.read_float32(), second.read_float32())


def _digest(tensor: StoredTensor) -> bytes:
    values = np.asarray(tensor.read())
    return values.dtype.name.encode() + xxh3_128_digest(values.reshape(-1).view(np.uint8).data)


def _salt(contents: Mapping[str, bytes]) -> bytes:
    return xxh3_128_digest(repr(sorted(contents.items())).encode()) if contents else b""
