"""Matches tensors whose names and layouts differ between a checkpoint and a model in memory.

Transformers renames modules and fuses experts as it loads, in ways that change with its version.
So both sides are brought to one plain form, in which each expert has matrices of its own.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenmill.checkpoints import StoredTensor, views
from tokenmill.errors import CheckpointError

HEADS = ("lm_head.weight", "proj_out.weight")
EMBEDDINGS = ("embed_tokens.weight", "text_model.embed_tokens.weight", "wte.weight")
"""These, like `HEADS`, are plain names."""

_REWRITES = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        # What DDP, torch.compile, FSDP and activation checkpointing wrap around a module.
        r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.": "",
        r"^((model|language_model|backbone|transformer|bert|roberta|distilbert|mpnet)\.)+": "",
        r"^vision_tower\.vision_model\.": "vision_tower.",
        r"^vision_embedder\.|^embed_vision\.multimodal_embedder\.": "embed_vision.",
        r"^embeddings?\.weight$": "embed_tokens.weight",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"\.router\.layer\.": ".router.",
        r"(?<=\d)\.w1\.": ".gate_proj.",
        r"(?<=\d)\.w2\.": ".down_proj.",
        r"(?<=\d)\.w3\.": ".up_proj.",
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
    }.items()
]
_STACK = re.compile(r"(.*\bexperts)\.(gate_up|up|down)_proj")


def plain_name(name: str) -> str:
    for pattern, plain in _REWRITES:
        name = pattern.sub(plain, name)
    return name


def _pieces(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """A stack of experts as matrices of its own rows, in order, by their plain names."""
    if len(tensor.shape) != 3 or not (stack := _STACK.fullmatch(plain_name(name))):
        return {}
    kinds, (count, rows, _) = stack[2].split("_"), tensor.shape
    names = [f"{stack[1]}.{index}.{kind}_proj.weight" for index in range(count) for kind in kinds]
    parts = views.split_rows(tensor, *[rows // len(kinds)] * len(names))
    return dict(zip(names, parts, strict=True))


def _has_inputs_first(tensors: Mapping[str, StoredTensor], width: int) -> bool:
    """Only the down projections tell, since the gates and ups together may be square."""
    downs = (t for name, t in tensors.items() if name.endswith("experts.down_proj"))
    return any(down.shape[1:2] != (width,) for down in downs)


def _transposed(name: str, tensor: StoredTensor) -> StoredTensor:
    if len(tensor.shape) != 3 or not _STACK.fullmatch(name):
        return tensor
    count, rows, columns = tensor.shape
    matrices = [views.transposed(views.item(tensor, index)) for index in range(count)]
    return views.stacked(tensor.name, matrices, count, columns, rows)


@dataclass
class Matches:
    by_key: dict[str, list[StoredTensor]] = field(default_factory=dict)
    """What replaces each stored tensor. Tied weights may come under several names."""
    keys_of: dict[str, list[str]] = field(default_factory=dict)
    """For each given name that is known, the stored tensors that it is part of."""

    def add(self, key: str, tensor: StoredTensor, *names: str) -> None:
        self.by_key.setdefault(key, []).append(tensor)
        for name in names:
            self.keys_of.setdefault(name, []).append(key)


class Names:
    """A key is the name of one of the `stored` tensors."""

    def __init__(
        self, stored: Mapping[str, StoredTensor], aliases: Mapping[str, str], width: int = 0
    ) -> None:
        """`aliases` lead from plain names to keys. `width` is that of the hidden states, for a
        family whose stacks of experts may have their inputs or their outputs first."""
        self._stored, self._width = stored, width
        self._keys: dict[str, str | None] = {}
        for key in stored:
            plain = plain_name(key)
            self._keys[plain] = None if plain in self._keys else key  # Ambiguous ones need keys.
        self._keys |= aliases

    def match(self, given: Mapping[str, StoredTensor]) -> Matches:
        """Names that are unknown are left out. Shapes are not checked."""
        width = self._width
        if width and _has_inputs_first(given, width) != _has_inputs_first(self._stored, width):
            given = {name: _transposed(name, tensor) for name, tensor in given.items()}
        matches, loose = Matches(), dict[str, str]()
        for name, tensor in given.items():
            plain = plain_name(name)
            if key := name if name in self._stored else self._keys.get(plain):
                matches.add(key, tensor, name)
            elif pieces := _pieces(name, tensor):
                keys = [self._keys.get(piece) for piece in pieces]
                for key, piece in zip(keys, pieces.values(), strict=True):
                    if key and all(keys):
                        matches.add(key, piece, name)
            else:
                loose[plain] = name
        for key, stack in self._stored.items() if loose else ():
            wanted = _pieces(key, stack)
            if not (names := [loose[piece] for piece in wanted if piece in loose]):
                continue
            if len(names) < len(wanted):
                raise CheckpointError(
                    f"the model holds {names[0]!r} within {key!r}, so all of that tensor's experts "
                    "must come in one update"
                )
            for name, piece in zip(names, wanted.values(), strict=True):
                if (shape := given[name].shape) != piece.shape:
                    raise CheckpointError(
                        f"the tensor {name!r} needs the shape {piece.shape}, not {shape}"
                    )
            matches.add(key, views.stacked(key, [given[n] for n in names], *stack.shape), *names)
        return matches

    def unknown(self, name: str) -> CheckpointError:
        hint = ""
        if ".lora_" in name or ".base_layer." in name:
            hint = "; merge the adapter into its base model first"
        elif similar := difflib.get_close_matches(name[:200], self._stored, 1):
            hint = f"; the closest is {similar[0]!r}"
        return CheckpointError(f"the model has no tensor {name[:200]!r}{hint}")
