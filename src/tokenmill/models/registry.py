"""Finds the family of a checkpoint, and chooses what it computes."""

import importlib.util
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.projector import GgufProjector
from tokenmill.checkpoints.modules import has_modules
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.checkpoint import CheckpointOptions
from tokenmill.config.choices import LoadFormat, ModelImpl, RunnerName
from tokenmill.config.json import JsonObject
from tokenmill.config.pooler import PoolerConfig
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.families import FAMILIES, FIRST_FAMILIES, load_family
from tokenmill.models.family import Family
from tokenmill.models.heads import TOKEN_CLASSIFIER, HeadSpec
from tokenmill.models.spec import ModelSpec
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.towers.images import ImageProcessor, SaltedProcessor
from tokenmill.models.towers.tower import Tower
from tokenmill.models.transformer import Transformer
from tokenmill.models.weights import Weights

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint, EntryPoints

logger = logging.getLogger(__name__)

ENTRY_POINTS = "tokenmill.models"

_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SCORES = ("ForSequenceClassification", TOKEN_CLASSIFIER)
_EMBEDS = ("Model", "ForMaskedLM", "ForPreTraining")
_CLASS = re.compile(rf"(?:_?text)?({'|'.join((*_GENERATES, *_SCORES, *_EMBEDS))})?$", re.IGNORECASE)


def open_supported(
    model: str,
    revision: str | None = None,
    load_format: LoadFormat = "auto",
    options: CheckpointOptions | None = None,
    model_impl: ModelImpl = "vllm",
) -> Checkpoint:
    """`open_checkpoint`, but an unknown architecture is refused before its weights download."""
    check = partial(check_supported, model, model_impl)
    if options and model_impl == "transformers":
        options = replace(options, media=replace(options.media, is_enabled=False))
    return open_checkpoint(model, revision, load_format, check, options)


def check_supported(model: str, model_impl: ModelImpl, config: JsonObject) -> None:
    if config.get("speculators_model_type") == "eagle3" or (
        "draft_vocab_size" in config and config.get("num_hidden_layers") == 1
    ):
        raise CheckpointError(
            f"{model} is an EAGLE-3 head, not a whole model. Load the model that it was "
            'trained for, and name the head in speculative_config, with "method": "eagle3".'
        )
    _choose_family(Settings(model, config), model_impl)


def describe_model(
    checkpoint: Checkpoint,
    runner: RunnerName = "auto",
    model_impl: ModelImpl = "vllm",
    pooler: PoolerConfig | None = None,
) -> ModelSpec:
    """Checks the config and the tensors' shapes, and keeps no weight in memory."""
    config = Settings(checkpoint.name, checkpoint.config)
    architecture, pooler = _architecture(config), pooler or PoolerConfig()
    if pooler.task and runner == "auto":
        runner = "pooling"
    if (kind := _choose_family(config, model_impl)) is None:
        from tokenmill.models.fallback import TransformersModel

        spec = TransformersModel(checkpoint, architecture, runner)
        if model_impl == "auto":
            logger.warning(
                "tokenmill has no family for %s, so %s runs as %s defines it, in PyTorch, which "
                "is slower",
                architecture,
                checkpoint.name,
                spec.library,
            )
        return spec
    scores = architecture.endswith(_SCORES)
    named_to_pool = scores or (
        architecture.endswith(_EMBEDS) and not architecture.endswith(_GENERATES)
    )
    pools = named_to_pool or has_modules(checkpoint) if runner == "auto" else runner == "pooling"
    if pools:
        from tokenmill.models.pooling import classifies, has_logit_score

        scores = scores or has_logit_score(checkpoint)
        if pooler.task:
            scores = classifies(checkpoint, pooler.task, has_head=scores)
        # Its prompts are text, and a family may shape its blocks for a tower.
        checkpoint = replace(checkpoint, media=replace(checkpoint.media, is_enabled=False))
    family = kind(config, Weights(checkpoint, headless=pools and not scores))
    family.config.require("is_causal", True)
    family.config.require("per_layer_config", {})
    stack = family.stack()
    if isinstance(stack, DecoderSpec) and not pools:
        head = family.head(stack.embedding.tokens)
        tower = family.tower() if checkpoint.media.is_enabled or kind.needs_tower else None
        return _decoder(checkpoint.name, stack, head, tower)
    if runner == "generate":
        raise ConfigError(
            f"runner is 'generate', but {checkpoint.name} is an encoder, which can only embed or "
            "score; leave runner at 'auto'"
        )
    from tokenmill.models import pooling

    if scores:
        return pooling.configured(pooling.scorer(checkpoint, family, stack, architecture), pooler)
    return pooling.configured(pooling.embedder(checkpoint, family, stack), pooler)


def _decoder(name: str, stack: DecoderSpec, head: HeadSpec, tower: Tower | None) -> Transformer:
    parts = name, stack, head, stack.context_length
    if tower and not tower.images:
        from tokenmill.models.encoder_decoder import EncoderDecoder
        from tokenmill.models.towers.speech import SpeechTower

        if isinstance(tower, SpeechTower):
            return EncoderDecoder(*parts, tower=tower, speech=tower.speech)
    return Transformer(*parts, tower=tower)


def family_of(checkpoint: Checkpoint) -> Family:
    return _kind_of(checkpoint)(Settings(checkpoint.name, checkpoint.config), Weights(checkpoint))


def image_processor(checkpoint: Checkpoint, spec: ModelSpec) -> ImageProcessor | None:
    images = spec.tower.images if spec.tower else None
    if images and checkpoint.projector:
        return SaltedProcessor(images, checkpoint.projector.digest().encode())
    return images


def family_files(checkpoint: Checkpoint) -> tuple[Path, ...]:
    """The modules that define the checkpoint's family and its bases."""
    modules = (sys.modules.get(base.__module__) for base in _kind_of(checkpoint).__mro__)
    files = (getattr(module, "__file__", None) for module in modules)
    return tuple(map(Path, dict.fromkeys(filter(None, files))))


def _kind_of(checkpoint: Checkpoint) -> type[Family]:
    config = Settings(checkpoint.name, checkpoint.config)
    return _find_family(checkpoint.name, _architecture(config))


def _architecture(config: Settings) -> str:
    match config.get("architectures"), config.get("model_type"):
        case [str(name), *_], _:
            return name
        case _, str(kind):
            return kind
    raise config.refuse("architectures", "a list of class names")


def _choose_family(config: Settings, model_impl: ModelImpl) -> type[Family] | None:
    """None if Transformers' own definition is to run, and can."""
    model, architecture = config.source, _architecture(config)
    if model_impl == "transformers":
        if obstacle := _transformers_obstacle(architecture, config.values):
            raise CheckpointError(f"{model} cannot run through Transformers: {obstacle}")
        return None
    try:
        return _find_family(model, architecture)
    except _UnknownArchitectureError as error:
        way_out = "Or try Transformers' own definition, with model_impl='transformers'"
        if model_impl == "auto":
            if not (obstacle := _transformers_obstacle(architecture, config.values)):
                return None
            way_out = f"Nor can it run with model_impl='transformers': {obstacle}"
        raise CheckpointError(f"{error} {way_out}.") from None


def _transformers_obstacle(architecture: str, config: JsonObject) -> str | None:
    cure = "pip install 'tokenmill[transformers]'"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return f"that needs PyTorch and Transformers: {cure}"
    try:
        from tokenmill.models.fallback import find_obstacle
    except ImportError as error:
        return f"the installed version does not fit ({error}): {cure}"
    return find_obstacle(architecture, config)


class _UnknownArchitectureError(CheckpointError):
    pass


def _find_family(model: str, architecture: str) -> type[Family]:
    own = next((name for name in FAMILIES if _stem(name) == _stem(architecture)), "")
    if own in FIRST_FAMILIES:
        return load_family(own)
    added = _entry_points()
    for point in added:
        if _stem(point.name) == _stem(architecture):
            return _load(point)
    if own:
        return load_family(own)
    raise _UnknownArchitectureError(
        f"{model}: the architecture {architecture!r} is not supported; tokenmill runs "
        f"{', '.join([*FAMILIES, *sorted(added.names)])}. A package can add a family through the "
        f"entry point group {ENTRY_POINTS}."
    )


def find_gguf(settings: GgufSettings) -> GgufArchitecture:
    """How to read a GGUF file. Plug-ins are imported only if they could win."""
    names = []
    for families in (
        map(load_family, FIRST_FAMILIES),
        _plugin_families(),
        map(load_family, FAMILIES),
    ):
        declared = [kind.gguf for kind in families if "gguf" in vars(kind) and kind.gguf]
        if matching := [gguf for gguf in declared if gguf.matches(settings)]:
            return max(matching, key=lambda gguf: gguf.only_with is not None)
        names += [name for gguf in declared for name in (gguf.name, *gguf.aliases)]
    known = ", ".join(dict.fromkeys(names))
    raise settings.error(f"its architecture {settings.architecture!r} is not one of {known}")


def gguf_projectors() -> Iterator[GgufProjector]:
    """How the mmproj files of all families are read."""
    for kind in chain(_plugin_families(), map(load_family, FAMILIES)):
        if "projectors" in vars(kind):
            yield from kind.projectors


def _plugin_families() -> Iterator[type[Family]]:
    for point in _entry_points():
        try:
            yield _load(point)
        except CheckpointError as error:  # The file may be for another plug-in.
            logger.warning("%s", error)


def _entry_points() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINTS)


def _load(point: "EntryPoint") -> type[Family]:
    what = f"The entry point {point.name} = {point.value} in {ENTRY_POINTS}"
    try:
        loaded = point.load()
    except Exception as error:  # Importing another package can raise anything.
        raise CheckpointError(f"{what} cannot be loaded: {error!r}") from error
    if isinstance(loaded, type) and issubclass(loaded, Family):
        return loaded
    raise CheckpointError(f"{what} is not a subclass of tokenmill.models.Family")


def _stem(name: str) -> str:
    """What the classes of a family have in common with its `model_type`."""
    return re.sub("[-_]", "", _CLASS.sub("", name)).lower()
