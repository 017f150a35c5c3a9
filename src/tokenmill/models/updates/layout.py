"""Which of a checkpoint's tensors a model holds, and what it derives from each.

A family is asked to describe the model again, over replaced tensors. So whatever it splits,
permutes or scales at start-up, it does alike in an update.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.checkpoints import Checkpoint, StoredTensor
from tokenmill.checkpoints.modules import has_modules
from tokenmill.config.sections import ModelSource, Shard
from tokenmill.config.speculation import DraftHeadConfig, Speculation
from tokenmill.errors import CheckpointError
from tokenmill.models.drafting import with_draft_head
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.models.spec import Borrowed, ModelSpec, all_tensors
from tokenmill.models.updates.names import EMBEDDINGS, HEADS, Names, plain_name

_MARKED = re.compile("\0([^\0]*)\0")
"""A view's name contains its parent's, so a key between these marks shows where it comes from."""
_BUFFERS = re.compile(
    r"(e_score_correction_bias|expert_bias|layer_scalar|std_(bias|scale)|(in|out)put_(min|max))$"
)
"""Vectors that `named_parameters()` leaves out. No level of sleep discards a vector."""


class Derived(NamedTuple):
    """One of the sources in a weight table."""

    tensor: StoredTensor
    keys: frozenset[str]
    """The stored tensors that it is a view of. Empty if it comes from another file."""


def open_weights(source: ModelSource) -> Checkpoint:
    options = replace(source.options, skips_tokenizer=True)
    return open_supported(
        source.model, source.revision, source.load_format, options, source.model_impl
    )


class Layout:
    """Of the model that was loaded from `checkpoint`, whose files need no longer exist."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        source: ModelSource,
        speculation: Speculation | None,
        ties_head: bool,
    ) -> None:
        self._checkpoint, self._source, self._speculation = checkpoint, source, speculation
        self.stored = dict(checkpoint.tensors)
        """By key. Dummy weights are added as they are asked for."""
        self._spec = spec = self._describe_first(ties_head)
        if isinstance(spec, Borrowed):
            self.stored = dict(spec.updatable)
            aliases = {plain_name(name): key for name, key in spec.aliases.items()}
            self.held, needed = frozenset(self.stored), frozenset(spec.parameters)
        else:
            tied = _keys(spec.token_tables["embedding"]) if ties_head else ()
            aliases = {name: key for key in tied for name in (*HEADS, *EMBEDDINGS)}
            self.held = needed = _all_keys(spec)
            if isinstance(speculation, DraftHeadConfig):
                self.held = _all_keys(self._with_head(checkpoint, {}))
        self.needed = frozenset(key for key in needed if not _BUFFERS.search(key))
        """The keys of a whole update. `held` has those of buffers and of a draft head too."""
        tables = spec.token_tables
        is_either_way = (
            "embedding" in tables and checkpoint.config.get("model_type") == "qwen3_vl_moe"
        )
        width = tables["embedding"].shape[1] if is_either_way else 0
        self.names = Names(self.stored, aliases, width)

    def tensors_of(self, other: Checkpoint) -> Mapping[str, StoredTensor]:
        """Transformers converts those of a model that it runs, which reads them all at once."""
        if isinstance(self._spec, Borrowed):
            return self._spec.convert(other)
        return other.tensors

    def check_same_model(self, other: Checkpoint) -> None:
        """Only weights are replaced, so whatever else decides the outputs must be equal."""
        if other.config == self._checkpoint.config and not self.takes_modules(other):
            return
        other = replace(
            self._base(other),
            config=other.config,
            tensors=other.tensors,
            invent=None,
            name=other.name,
        )
        ours, theirs = (
            dict(_settings(spec.settings if isinstance(spec, Borrowed) else spec))
            for spec in (self._spec, self._describe(other))
        )
        for path in (path for path in ours | theirs if ours.get(path) != theirs.get(path)):
            raise CheckpointError(
                f"{other.name} is not the same model as {self._checkpoint.name}: their configs "
                f"lead to another {path.lstrip('.')}"
            )

    def takes_modules(self, other: Checkpoint | None) -> bool:
        """Whether it brings a pooling model's last layers, which are not among the keys."""
        return other is not None and self._spec.task != "generate" and has_modules(other)

    def derive(
        self, given: Mapping[str, StoredTensor], shard: Shard, files: Checkpoint | None = None
    ) -> dict[str, Derived]:
        """Every source of a shard by its name, with `given` in place of those keys' tensors.

        `files` is the checkpoint that they come from, if any.
        """
        if isinstance(self._spec, Borrowed):
            return {key: Derived(t, frozenset([key])) for key, t in given.items()}
        derived = {}
        for tensor in all_tensors(self._with_head(self._base(files), given), shard):
            name = _MARKED.sub(lambda mark: self.stored[mark[1]].name, tensor.name)
            derived[name] = Derived(replace(tensor, name=name), _keys(tensor))
        return derived

    def _base(self, other: Checkpoint | None) -> Checkpoint:
        """A trainer need not save a tokenizer or an image processor: the first ones stay."""
        if other and self.takes_modules(other):
            return replace(self._checkpoint, source=other.source)
        return self._checkpoint

    def _describe_first(self, ties_head: bool) -> ModelSpec:
        if ties_head and (copies := [key for key in self.stored if plain_name(key) in HEADS]):
            copy = self.stored.pop(copies[0])
            with contextlib.suppress(CheckpointError):
                return self._describe(self._marked(self._checkpoint, {}))
            self.stored[copies[0]] = copy  # It is the embedding's only name.
        return self._describe(self._marked(self._checkpoint, {}))

    def _describe(self, checkpoint: Checkpoint) -> ModelSpec:
        source = self._source
        return describe_model(checkpoint, source.runner, source.model_impl, source.pooler)

    def _with_head(self, base: Checkpoint, given: Mapping[str, StoredTensor]) -> ModelSpec:
        marked = self._marked(base, given)
        return with_draft_head(marked, self._describe(marked), self._speculation, self._source)[1]

    def _marked(self, base: Checkpoint, given: Mapping[str, StoredTensor]) -> Checkpoint:
        def marked(key: str) -> StoredTensor:
            return replace(given.get(key) or self.stored[key], name=f"\0{key}\0")

        def recording(invent: _Invent) -> _Invent:
            def record(key: str, shape: tuple[int, ...]) -> StoredTensor:
                self.stored.setdefault(key, invent(key, shape))
                return marked(key)

            return record

        if base.invent:
            return replace(base, invent=recording(base.invent))
        return replace(base, tensors={key: marked(key) for key in self.stored})


_Invent = Callable[[str, tuple[int, ...]], StoredTensor]


def _keys(tensor: StoredTensor) -> frozenset[str]:
    return frozenset(_MARKED.findall(tensor.name))


def _all_keys(spec: ModelSpec) -> frozenset[str]:
    return frozenset().union(*map(_keys, all_tensors(spec, Shard())))


def _settings(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """All that a spec says, apart from the names and the values of its tensors."""
    if isinstance(value, StoredTensor):
        yield f"{path}.shape", value.shape
    elif isinstance(value, np.ndarray):
        yield path, value.tobytes()
    elif isinstance(value, str | int | float | range):
        yield path, value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name not in ("name", "origin"):
                yield from _settings(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, Mapping | Sequence):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _settings(item, f"{path}.{key}")
