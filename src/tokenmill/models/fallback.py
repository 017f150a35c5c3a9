"""The `ModelSpec` of a decoder that runs as Transformers defines it.

Importing this module imports PyTorch and Transformers.
"""

import contextlib
import functools
import json
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from tokenmill.backends.batch import Input
from tokenmill.backends.ops import CacheSpec, MixtureSpec, Model, Ops, T
from tokenmill.backends.torch.transformers.definition import (
    VERSION,
    Definition,
    DefinitionError,
)
from tokenmill.backends.torch.transformers.loading import Loader
from tokenmill.backends.torch.transformers.probe import Outline, probe
from tokenmill.backends.torch.transformers.program import OnPyTorch
from tokenmill.checkpoints import Checkpoint, StoredTensor, views
from tokenmill.checkpoints.modules import has_modules
from tokenmill.config.choices import RunnerName
from tokenmill.config.json import JsonObject
from tokenmill.config.sections import CacheRules, PoolingConfig, Shard, Task
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.caches import CacheLayout
from tokenmill.models.parts import PagedCache
from tokenmill.models.transformer import attention_cost

logger = logging.getLogger(__name__)

_ZERO = np.float32(0)
_NO_SETTING = re.compile(r"_name_or_path|transformers_version|dtype|use_cache|\w+_token_id")
"""Keys that a trainer changes as it saves, and that no forward pass here depends on."""


def find_obstacle(architecture: str, config: JsonObject) -> str | None:
    """Why the definition cannot run, as far as that shows without weights."""
    try:
        _examine(architecture, json.dumps(config))
    except DefinitionError as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=2)
def _examine(architecture: str, config: str) -> tuple[Definition, Outline]:
    definition = Definition.find(architecture, json.loads(config))
    return definition, probe(definition)


def _model_settings(config: Mapping[str, object]) -> dict[str, object]:
    return {
        key: _model_settings(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not _NO_SETTING.fullmatch(str(key))
    }


class TransformersModel:
    task: Task = "generate"
    pooling: PoolingConfig | None = None
    inputs: Sequence[Input] = ()
    tower = media_rules = None
    library = f"Transformers {VERSION}"

    def __init__(self, checkpoint: Checkpoint, architecture: str, runner: RunnerName) -> None:
        self._name = checkpoint.name
        with self._named():
            if checkpoint.source is None:
                raise DefinitionError("it is a GGUF file; use the model's safetensors")
            if runner == "pooling" or (runner == "auto" and has_modules(checkpoint)):
                raise DefinitionError("it would embed or score, and only generation is served")
            definition, outline = _examine(architecture, json.dumps(checkpoint.config))
        self.vocab_size, self.context_length = outline.vocab_size, outline.context_length
        self.linear_modules: Mapping[str, tuple[int, int]] = {}
        self.token_tables: Mapping[Literal["embedding", "head"], StoredTensor] = {}
        num_weights = sum(map(math.prod, outline.parameters.values()))
        self.position_cost = attention_cost(outline.attention) / num_weights

        needs = [
            PagedCache(CacheSpec(spec.num_kv_heads, spec.head_dim), spec.window)
            for spec in outline.attention
        ]
        layout = CacheLayout.of(needs, self.context_length, is_scratch=False)
        self.cache_rules = CacheRules(layout.windows)
        caches, places = layout.for_shard(needs, range(len(needs)))
        self.caches, self.state_width = caches, 0
        tensors, invent = checkpoint.tensors, checkpoint.invent
        if invent:
            tensors = {name: invent(name, shape) for name, shape in outline.parameters.items()}
        firsts = [place for place, *_ in places]
        self._loader = Loader(definition, outline, tensors, invent is None, caches, firsts)

    @property
    def num_experts(self) -> int:
        return 0

    def check_split(self, num_stages: int, num_ranks: int) -> None:
        sizes = {"pipeline_parallel_size": num_stages, "tensor_parallel_size": num_ranks}
        for option, size in sizes.items():
            if size > 1:
                raise ConfigError(
                    f"{option} is {size}, but {self._name} runs through Transformers, where the "
                    "only size that works is 1"
                )

    def tensors(self, shard: Shard) -> Iterable[StoredTensor]:
        """Quantized ones are expanded to floats."""
        for tensor in self._loader.tensors.values():
            yield replace(tensor, nbytes=max(tensor.nbytes, 2 * math.prod(tensor.shape)))

    @property
    def parameters(self) -> Collection[str]:
        return self._loader.outline.parameters

    @property
    def aliases(self) -> Mapping[str, str]:
        return self._loader.outline.aliases

    @functools.cached_property
    def updatable(self) -> Mapping[str, StoredTensor]:
        shapes = self._loader.outline.updatable.items()
        return {name: views.in_memory(name, np.broadcast_to(_ZERO, size)) for name, size in shapes}

    @functools.cached_property
    def settings(self) -> Mapping[str, object]:
        return _model_settings(self._loader.definition.config().to_dict())

    def convert(self, checkpoint: Checkpoint | None) -> Mapping[str, StoredTensor]:
        loader = self._loader
        if checkpoint is not None:
            loader = replace(loader, tensors=checkpoint.tensors, is_complete=True)
        with self._named():
            return loader.convert()

    def mixtures(self, shard: Shard) -> Sequence[MixtureSpec]:
        return ()

    def build(self, ops: Ops[T], shard: Shard) -> Model[T]:
        if not isinstance(ops, OnPyTorch):
            raise ConfigError(f"{self._name} runs through Transformers, which this device cannot")
        if any(t.nbytes < 2 * math.prod(t.shape) for t in self._loader.tensors.values()):
            logger.warning("Through Transformers, quantized weights are expanded to floats")
        with self._named():
            return ops.build_in_pytorch(self._loader)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except DefinitionError as error:
            message = f"{self._name} cannot run through Transformers: {error}"
            raise CheckpointError(message) from error
