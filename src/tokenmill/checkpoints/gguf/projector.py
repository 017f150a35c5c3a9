"""How a family describes its mmproj files, in which llama.cpp keeps a model's vision tower."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeAlias

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufSettings
from tokenmill.config.json import JsonObject

Tensors: TypeAlias = dict[str, StoredTensor]

_NAME = re.compile(r"(.+?)(\.(?:weight|bias))?")
_NUMBER = re.compile(r"(?<=\.)\d{1,4}(?=\.)", re.ASCII)
_SOUND = ("a.", "mm.a.")


@dataclass(frozen=True)
class GgufProjector:
    """Translates an mmproj file to Transformers' config keys and tensor names. Both join those of
    the text model, whose config stays flat, without a `text_config`."""

    name: str
    """The file's `clip.projector_type`."""
    architectures: Collection[str]
    """Of the text files that it goes with."""
    _: KW_ONLY
    tokens: Mapping[str, Sequence[str]]
    """Config keys, each of which gets the id of the first of its tokens that the model has."""
    names: Mapping[str, str]
    """The module of each tensor, where `{}` stands for a number such as a block's. A tensor's
    whole name maps to a whole name instead."""
    config: Callable[[GgufSettings, Tensors], JsonObject]
    """From the keys under `clip.` and the restored tensors, to keys such as `vision_config`."""
    processor: Callable[[GgufSettings], JsonObject] = lambda settings: {}
    """What preprocessor_config.json would hold, besides the mean and the deviation."""
    restore: Callable[[Tensors], Tensors] = lambda tensors: tensors
    """Undoes whatever else the converter did to the renamed tensors. It raises `KeyError` for a
    missing tensor, and `ValueError` for a wrong shape."""
    class_name: str | None = None
    """The Transformers class to run, unless the text file's own family has the tower."""

    def token_ids(self, vocabulary: Sequence[str]) -> dict[str, int] | None:
        """None if the vocabulary is not that of a model that takes these images."""
        ids = {}
        for key, spellings in self.tokens.items():
            if (token := next((each for each in spellings if each in vocabulary), None)) is None:
                return None
            ids[key] = vocabulary.index(token)
        return ids

    def translate(self, settings: GgufSettings, stored: Iterable[StoredTensor]) -> Tensors:
        """An encoder of sound in the same file is left out."""
        own = {tensor.name: tensor for tensor in stored if not tensor.name.startswith(_SOUND)}
        renamed = {}
        for name, tensor in _with_mlps_in_order(settings, own).items():
            if (new := self._rename(name)) is None:
                raise settings.error(f"it has a tensor {name}, which {self.name!r} does not use")
            renamed[new] = replace(tensor, name=new)
        try:
            restored = self.restore(renamed)
        except KeyError as error:
            raise settings.error(f"it lacks the tensor for {error}") from None
        except ValueError as error:
            raise settings.error(f"it has a tensor in a wrong shape: {error}") from None
        return {name: replace(tensor, name=name) for name, tensor in restored.items()}

    def _rename(self, name: str) -> str | None:
        for pattern in (name, _NUMBER.sub("{}", name, count=1)):
            match = _NAME.fullmatch(pattern)
            module, suffix = match.groups("") if match else ("", "")
            found = self.names.get(pattern) or (
                module in self.names and self.names[module] + suffix
            )
            if found:
                return found.format(*_NUMBER.findall(name))
        return None


def vision_config(settings: GgufSettings) -> dict[str, int | float]:
    """The sizes that every file states, under SigLIP's names."""
    return {
        "hidden_size": settings.count("vision.embedding_length"),
        "intermediate_size": settings.count("vision.feed_forward_length"),
        "num_hidden_layers": settings.count("vision.block_count"),
        "num_attention_heads": settings.count("vision.attention.head_count"),
        "image_size": settings.count("vision.image_size"),
        "patch_size": settings.count("vision.patch_size"),
        "layer_norm_eps": settings.number("vision.attention.layer_norm_epsilon"),
    }


def _with_mlps_in_order(settings: GgufSettings, tensors: Tensors) -> Tensors:
    """Early converters gave `ffn_up` and `ffn_down` each other's names."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down is None or down.shape[0] == settings.count("vision.embedding_length"):
        return tensors
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        re.sub("ffn_up|ffn_down", lambda match: swapped[match[0]], name): tensor
        for name, tensor in tensors.items()
    }
