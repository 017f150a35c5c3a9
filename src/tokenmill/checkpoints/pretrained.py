"""A model as Transformers saves it: config.json, a tokenizer and weights."""

from collections.abc import Callable
from typing import TypeAlias

from tokenmill.checkpoints import dummy
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.digest import fingerprint, lazy_digest, watching
from tokenmill.checkpoints.overrides import overridden
from tokenmill.checkpoints.quantized.methods import (
    TensorBuilder,
    declared_quantization,
    quantized_builder,
)
from tokenmill.checkpoints.shards import find_shards
from tokenmill.checkpoints.source import Replacements, Source, read_optional
from tokenmill.checkpoints.text import find_eos_ids, load_text_assets, replaced_text
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError

ConfigCheck: TypeAlias = Callable[[JsonObject], object]


def open_pretrained(
    source: Source,
    name: str,
    given: Replacements,
    check: ConfigCheck | None,
    *,
    takes_pickles: bool,
) -> Checkpoint:
    """Checks the small files before it downloads any weights."""
    config = read_config(source, given.config, check)
    build_tensors = _tensor_builder(source, config)
    generation_config = read_optional(source, "generation_config.json")
    shards = find_shards(source, takes_pickles)
    text = replaced_text(given, config) or load_text_assets(source, config)
    eos_token_ids = find_eos_ids(source.name, config, generation_config, text)
    folder = source.fetch(shards.files)
    entries = shards.read(folder)
    layout = [file for file in (shards.index, "quantize_config.json") if (folder / file).is_file()]
    return Checkpoint(
        name=name,
        config=config,
        generation_config=generation_config,
        eos_token_ids=eos_token_ids,
        text=text,
        tensors=build_tensors(entries),
        identity=fingerprint((folder / shard for shard in shards.files), config),
        digest=lazy_digest((folder / file for file in (*shards.files, *layout)), config),
        is_unchanged=watching(folder / shard for shard in shards.files),
        source=source,
        media=given.media,
    )


def open_dummy(source: Source, name: str, given: Replacements) -> Checkpoint:
    """Needs only config.json, and fetches no weights."""
    if "config.json" not in source.files:
        raise CheckpointError(
            f"load_format='dummy' needs a config.json, which {source.name} lacks."
        )
    config = overridden(read_optional(source, "config.json"), given.config)
    generation_config = read_optional(source, "generation_config.json")
    has_tokenizer = "tokenizer.json" in source.files
    text = replaced_text(given, config) or (
        load_text_assets(source, config) if has_tokenizer else dummy.byte_tokenizer(config)
    )
    identity = fingerprint((), config)
    return Checkpoint(
        name=name,
        config=config,
        generation_config=generation_config,
        eos_token_ids=find_eos_ids(source.name, config, generation_config, text),
        text=text,
        tensors={},
        identity=identity,
        digest=lambda folder=None: identity,
        source=source,
        invent=dummy.inventor(name, config),
        media=given.media,
    )


def read_config(source: Source, overrides: JsonObject, check: ConfigCheck | None) -> JsonObject:
    if "config.json" not in source.files:
        raise CheckpointError(_no_config(source))
    config = overridden(read_optional(source, "config.json"), overrides)
    if check:
        check(config)
    return config


def find_quantization(source: Source, config: JsonObject) -> Json:
    """The settings with which the weights were quantized, if they were."""
    quantization = declared_quantization(config)
    # The first GPTQ checkpoints kept their settings in a file of their own.
    if not quantization and "quantize_config.json" in source.files:
        quantization = {"quant_method": "gptq", **read_optional(source, "quantize_config.json")}
    # So does ModelOpt, which at first named no method in config.json.
    has_method = isinstance(quantization, dict) and "quant_method" in quantization
    if not has_method and "hf_quant_config.json" in source.files:
        quantization = {"quant_method": "modelopt", **read_optional(source, "hf_quant_config.json")}
    return quantization


def _tensor_builder(source: Source, config: JsonObject) -> TensorBuilder:
    """Returns what turns the entries of the weight files into tensors."""
    if quantization := find_quantization(source, config):
        return quantized_builder(source.name, quantization)
    return lambda entries: {name: entry.stored() for name, entry in entries.items()}


def _no_config(source: Source) -> str:
    if "adapter_config.json" in source.files:
        return f"{source.name} is an adapter, not a whole model. Merge it into its base model."
    if inner := sorted(file for file in source.files if file.endswith("/config.json")):
        return (
            f"{source.name} has no config.json, but its folder {inner[0].rpartition('/')[0]} has."
        )
    return f"{source.name} is not a model: it has no config.json and no GGUF file."
