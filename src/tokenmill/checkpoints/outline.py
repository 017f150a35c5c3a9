"""A model's config and the shapes of its tensors, without downloading or reading its weights."""

from dataclasses import dataclass, replace

from tokenizers import Tokenizer
from tokenizers.models import BPE

from tokenmill.checkpoints import dummy
from tokenmill.checkpoints.checkpoint import Checkpoint, StoredTensor, TextAssets
from tokenmill.checkpoints.gguf.header import peek_header
from tokenmill.checkpoints.gguf.mmproj import TextFile
from tokenmill.checkpoints.gguf.model import choose_parts, outline_gguf
from tokenmill.checkpoints.locate import (
    local_path,
    open_checkpoint,
    open_source,
    prefers_gguf,
    split_quant,
)
from tokenmill.checkpoints.pretrained import ConfigCheck, find_quantization, read_config
from tokenmill.checkpoints.quantized.methods import quantized_builder
from tokenmill.checkpoints.shards import find_shards
from tokenmill.checkpoints.source import KnowsSizes, Replacements, Source
from tokenmill.config.checkpoint import CheckpointOptions
from tokenmill.config.json import JsonObject

_QUANTIZATION_KEYS = "quantization_config", "compression_config"


@dataclass(frozen=True)
class Outline:
    checkpoint: Checkpoint
    """Enough to describe the model. It cannot be run."""
    quantized_bytes: int | None = None
    """The size of a quantized model's safetensors files, for which `checkpoint` has floats."""


def open_outline(
    model: str, revision: str | None, check: ConfigCheck, options: CheckpointOptions
) -> Outline:
    """Takes what `open_checkpoint` takes, and refuses what it would from the config alone."""
    if (path := local_path(model)) and not path.is_dir():
        bare = replace(options, skips_tokenizer=True)
        return Outline(open_checkpoint(model, options=bare))
    place, quant = split_quant(model)
    source = open_source(place, revision, options.hub, f"The model {model!r}", records=False)
    if quant or prefers_gguf(source):
        parts = choose_parts(source, quant)
        headers = [peek_header(source, part) for part in parts]
        text = _checkpoint(model, *outline_gguf(headers, options.overrides))
        given = Replacements(None, options.overrides, media=options.media)
        file = TextFile(text, headers[0][0], source, parts[0])
        return Outline(file.with_projector(given, downloads=False))
    config = read_config(source, options.overrides, check)
    files, size = find_shards(source, takes_pickles=True).files, None
    if quantization := find_quantization(source, config):
        quantized_builder(source.name, quantization)  # It refuses a method that we lack.
        config, size = _unquantized(config), sum(_size(source, file) for file in files)
    return Outline(replace(_checkpoint(model, config, {}, source), media=options.media), size)


def _checkpoint(
    name: str, config: JsonObject, tensors: dict[str, StoredTensor], source: Source | None = None
) -> Checkpoint:
    return Checkpoint(
        name=name,
        config=config,
        generation_config={},
        eos_token_ids=frozenset(),
        text=TextAssets(Tokenizer(BPE()), {}, {}),
        tensors=tensors,
        identity="",
        digest=lambda folder=None: "",
        source=source,
        invent=None if tensors else dummy.inventor(name, config),
    )


def _size(source: Source, file: str) -> int:
    if isinstance(source, KnowsSizes):
        return source.size(file)
    return (source.fetch([file]) / file).stat().st_size


def _unquantized(config: JsonObject) -> JsonObject:
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _QUANTIZATION_KEYS
    }
