"""Turns a PEFT adapter's files into deltas, checked against the base model."""

import hashlib
import logging
import re
from collections.abc import Mapping

import numpy as np

from tokenmill.checkpoints.adapter import AdapterFiles
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import ModelConfig
from tokenmill.errors import CheckpointError
from tokenmill.lora.base_model import check_base_model
from tokenmill.lora.copies import EMBEDDING_NAMES, TokenTables, check_copies, is_copy
from tokenmill.lora.settings import LoraSettings, read_settings
from tokenmill.messages.adapter import TOKEN_EMBEDDING, Adapter, Delta

logger = logging.getLogger(__name__)

_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)"
    r"\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))"
)
# These depend on the class that held the model in training, such as `BertModel` or one with a head.
_WRAPPERS = re.compile(r"^((model|backbone|language_model|transformer|bert|roberta)\.)*")
# Parts of a checkpoint that a text never passes through. Adapters often cover them all the same.
_TOWER_MODULES = (
    *("vision_tower.", "vision_model.", "visual."),
    *("multi_modal_projector.", "embed_vision.", "connector."),
)
_UNUSED_MODULES = (*_TOWER_MODULES, "pooler.", "mtp.")


def read_adapter(
    files: AdapterFiles, model: ModelConfig, max_rank: int, tables: TokenTables
) -> Adapter:
    """Raises `CheckpointError`. The result shares no memory with the files."""
    settings = read_settings(files.config)
    check_copies(files.tensors, tables)
    ours = {_WRAPPERS.sub("", name): name for name in model.linear_modules}
    deltas: dict[str, Delta] = {}
    factors_of = _factors_by_module(files.tensors)
    for module, factors in factors_of.items():
        bare = _WRAPPERS.sub("", module)
        is_embedding = module.rpartition(".")[2] in EMBEDDING_NAMES
        name = TOKEN_EMBEDDING if is_embedding else ours.get(bare)
        if name is None and bare.startswith(_UNUSED_MODULES):
            continue
        if name is None or name in deltas:
            raise _unknown_module(module, settings, model)
        down, up = factors["A"], factors["B"]
        shape = up.shape[0], down.shape[1]
        own = _embedding_shape(model, tables) if is_embedding else model.linear_modules[name]
        if shape != own:
            raise _other_base(f"its {module} has the shape {shape}, not {own}", settings)
        deltas[name] = _delta(module, down, up, settings, max_rank)
    if not deltas:
        raise CheckpointError("It changes no layer that a text passes through.")
    targets = tuple(f".{target}" for target in settings.everywhere)
    for name in model.linear_modules:
        if name not in deltas and f".{name}".endswith(targets):
            raise _other_base(f"it has nothing for {name}, which target_modules names", settings)
    check_base_model(settings.base_model, model.name)
    if any(_WRAPPERS.sub("", module).startswith(_TOWER_MODULES) for module in factors_of):
        logger.warning(
            "An adapter's weights for the vision tower of %s are skipped, so images are encoded "
            "without them. To use them, serve what PEFT's merge_and_unload makes of it.",
            model.name,
        )
    return Adapter(_digest(deltas), deltas)


def _embedding_shape(model: ModelConfig, tables: TokenTables) -> tuple[int, ...]:
    """As a linear layer's: (outputs, inputs)."""
    if not model.adapts_embedding:
        raise CheckpointError(
            "It changes the token embedding, which this device cannot do. Serve what PEFT's "
            "merge_and_unload makes of it."
        )
    return tables()["embedding"].shape[::-1]


def _factors_by_module(tensors: Mapping[str, StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    modules: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if is_copy(name):
            continue
        match = _FACTOR.fullmatch(name)
        if match is None or len(tensor.shape) != 2:
            raise CheckpointError(
                f"It holds {name}, but only the lora_A and lora_B weights of linear layers and of "
                "the token embedding are supported: no biases or whole modules."
            )
        modules.setdefault(match["module"], {})[match["linear"] or match["embedding"]] = tensor
    for module, factors in modules.items():
        for lacking in {"A", "B"} - factors.keys():
            raise CheckpointError(f"It lacks the lora_{lacking} of {module}.")
    return modules


def _delta(
    module: str, down: StoredTensor, up: StoredTensor, settings: LoraSettings, max_rank: int
) -> Delta:
    rank = settings.rank(module)
    if not 0 < rank == down.shape[0] == up.shape[1]:
        raise CheckpointError(
            f"Its r and rank_pattern give {module} the rank {rank:g}, but its lora_A is "
            f"{down.shape} and its lora_B {up.shape}."
        )
    if rank > max_rank:
        raise CheckpointError(
            f"Its {module} has the rank {rank:g}, but max_lora_rank is {max_rank}; raise that."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = up.read_float32() * np.float32(settings.scaling(module))
        delta = Delta(down.read_float32(), scaled)
    if not all(np.isfinite(factor).all() for factor in delta):
        raise CheckpointError(f"Its {module} has NaN or infinite weights; its training diverged.")
    return delta


def _unknown_module(module: str, settings: LoraSettings, model: ModelConfig) -> CheckpointError:
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in model.linear_modules)
    if module.rpartition(".")[2] in kinds:
        return _other_base(f"it changes {module}, which {model.name} lacks", settings)
    return CheckpointError(
        f"It changes {module}, but in {model.name} an adapter can change only "
        f"{', '.join(kinds)} and the token embedding. It is for another base model, or must "
        "be merged into this one."
    )


def _other_base(evidence: str, settings: LoraSettings) -> CheckpointError:
    named = f" ({settings.base_model})" if settings.base_model else ""
    return CheckpointError(f"It is for another base model{named}: {evidence}.")


def _digest(deltas: Mapping[str, Delta]) -> bytes:
    digest = hashlib.sha256()
    for name, delta in sorted(deltas.items()):
        digest.update(f"{name}:{len(delta.down)}:".encode())
        for factor in delta:
            digest.update(factor.data)
    return digest.digest()
