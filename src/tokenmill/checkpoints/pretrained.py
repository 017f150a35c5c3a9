"""A model as Transformers saves it: config.json, a tokenizer and safetensors."""

from collections.abc import Callable
from typing import TypeAlias

from tokenmill.checkpoints import dummy
from tokenmill.checkpoints.checkpoint import Checkpoint, TextAssets
from tokenmill.checkpoints.digest import fingerprint, lazy_digest
from tokenmill.checkpoints.quantized.methods import TensorBuilder, quantized_builder
from tokenmill.checkpoints.safetensors import Entry, read_entries
from tokenmill.checkpoints.source import Source, is_inside, read_optional
from tokenmill.checkpoints.text import load_text_assets
from tokenmill.config.json import JsonObject
from tokenmill.errors import CheckpointError

ConfigCheck: TypeAlias = Callable[[JsonObject], object]

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_AUTOGPTQ = "gptq_model-"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def open_pretrained(source: Source, name: str, check: ConfigCheck | None) -> Checkpoint:
    """Checks the small files before it downloads any weights."""
    if "config.json" not in source.files:
        raise CheckpointError(_no_config(source))
    config = read_optional(source, "config.json")
    if check:
        check(config)
    build_tensors = _tensor_builder(source, config)
    generation_config = read_optional(source, "generation_config.json")
    shards = _weight_files(source)
    text = load_text_assets(source, config)
    eos_token_ids = _eos_token_ids(source, config, generation_config, text)
    folder = source.fetch(shards)
    entries: dict[str, Entry] = {}
    for shard, promised in shards.items():
        found = read_entries(folder / shard)
        if missing := [tensor for tensor in promised if tensor not in found]:
            raise CheckpointError(
                f"{folder / shard} lacks {missing[0]}, which {_INDEX} puts there."
            )
        # Where shards overlap, the index says which copy counts.
        entries = found | entries | {tensor: found[tensor] for tensor in promised}
    layout = [file for file in (_INDEX, "quantize_config.json") if (folder / file).is_file()]
    return Checkpoint(
        name=name,
        config=config,
        generation_config=generation_config,
        eos_token_ids=eos_token_ids,
        text=text,
        tensors=build_tensors(entries),
        identity=fingerprint((folder / shard for shard in shards), config),
        digest=lazy_digest((folder / file for file in (*shards, *layout)), config),
        source=source,
    )


def open_dummy(source: Source, name: str) -> Checkpoint:
    """Needs only config.json, and fetches no weights."""
    if "config.json" not in source.files:
        raise CheckpointError(
            f"load_format='dummy' needs a config.json, which {source.name} lacks."
        )
    config = read_optional(source, "config.json")
    generation_config = read_optional(source, "generation_config.json")
    has_tokenizer = "tokenizer.json" in source.files
    text = load_text_assets(source, config) if has_tokenizer else dummy.byte_tokenizer(config)
    identity = fingerprint((), config)
    return Checkpoint(
        name=name,
        config=config,
        generation_config=generation_config,
        eos_token_ids=_eos_token_ids(source, config, generation_config, text),
        text=text,
        tensors={},
        identity=identity,
        digest=lambda: identity,
        source=source,
        invent=dummy.inventor(name, config),
    )


def _tensor_builder(source: Source, config: JsonObject) -> TensorBuilder:
    """Returns what turns the entries of the weight files into tensors."""
    quantization = config.get("quantization_config") or config.get("compression_config")
    # The first GPTQ checkpoints kept their settings in a file of their own.
    if not quantization and "quantize_config.json" in source.files:
        quantization = {"quant_method": "gptq", **read_optional(source, "quantize_config.json")}
    if quantization:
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


def _weight_files(source: Source) -> dict[str, list[str]]:
    """Each file, with the tensors that the index promises in it."""
    if _SINGLE in source.files:
        return {_SINGLE: []}
    if _INDEX in source.files:
        return _indexed_files(source)
    top = sorted(file for file in source.files if "/" not in file)
    found = [file for file in top if file.endswith(".safetensors")]
    if len(found) == 1 and found[0].startswith(_AUTOGPTQ):
        return {found[0]: []}
    if found:
        raise CheckpointError(f"{source.name} has {found[0]}, but neither {_SINGLE} nor {_INDEX}.")
    if pickles := [file for file in top if file.endswith(_PICKLES) and file != "training_args.bin"]:
        raise CheckpointError(
            f"{source.name} has its weights only as a pickle ({pickles[0]}), which can run code "
            "and is never loaded. If you trust it, load it with Transformers and call "
            "save_pretrained to get safetensors."
        )
    raise CheckpointError(f"{source.name} has no weights: {_SINGLE} is missing.")


def _indexed_files(source: Source) -> dict[str, list[str]]:
    weight_map = read_optional(source, _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{_INDEX} of {source.name} has no weight_map.")
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str) or not is_inside(shard):
            raise CheckpointError(f"{_INDEX} of {source.name} puts {tensor} in {shard!r}.")
        shards.setdefault(shard, []).append(tensor)
    if missing := sorted(shard for shard in shards if shard not in source.files):
        raise CheckpointError(
            f"{source.name} lacks {len(missing)} of the {len(shards)} shards in {_INDEX}, "
            f"starting with {missing[0]}. Fetch the model again."
        )
    return dict(sorted(shards.items()))


def _eos_token_ids(
    source: Source, config: JsonObject, generation_config: JsonObject, text: TextAssets
) -> frozenset[int]:
    ids: list[int | None] = []
    for file, section in (
        ("config.json", config),
        ("config.json", config.get("text_config")),
        ("generation_config.json", generation_config),
    ):
        declared = section.get("eos_token_id") if isinstance(section, dict) else None
        for value in declared if isinstance(declared, list) else [declared]:
            if value is not None and type(value) is not int:
                raise CheckpointError(
                    f"eos_token_id in {file} of {source.name} must be an integer or a list of "
                    f"integers, not {declared!r}."
                )
            ids.append(value)
    if "eos_token" in text.special_tokens:
        ids.append(text.tokenizer.token_to_id(text.special_tokens["eos_token"]))
    return frozenset(id for id in ids if id is not None and id >= 0)
