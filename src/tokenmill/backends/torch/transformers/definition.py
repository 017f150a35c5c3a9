"""A checkpoint's class in the installed Transformers, and networks made from it.

Transformers is given a config and tensors, never a name or a folder, so it fetches nothing and
finds no code to run.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.models.auto import modeling_auto

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError, TokenmillError

VERSION = transformers.__version__

_LOADER_KEYS = re.compile(
    r"auto_map|(quantization|compression|fusion|kernel)_config|transformers_weights|return_dict"
    r"|_?(attn|experts)_implementation\w*|output_(attentions|hidden_states|router_logits)"
)
"""They name code or kernels to download, or change what a forward pass returns."""
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


class DefinitionError(CheckpointError):
    """Why a definition cannot run here. The message is a clause about "it", the model."""


@contextlib.contextmanager
def blaming_transformers(activity: str) -> Iterator[None]:
    try:
        yield
    except (TokenmillError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A definition can raise anything.
        cause = " ".join(str(error).split())
        raise DefinitionError(f"{activity} failed ({type(error).__name__}: {cause})") from error


@dataclass(frozen=True)
class Definition:
    kind: type[PreTrainedModel]
    values: JsonObject

    @classmethod
    def find(cls, architecture: str, config: JsonObject) -> "Definition":
        """`architecture` is a class name, or a `model_type`."""
        name = _CAUSAL.get(architecture, architecture)
        if name not in (*_CAUSAL.values(), *_MULTIMODAL.values()):
            remark = "; the checkpoint's own code never runs" if config.get("auto_map") else ""
            raise DefinitionError(f"Transformers {VERSION} has no decoder named {name!r}{remark}")
        with blaming_transformers(f"importing {name}"):
            return cls(getattr(transformers, name), _without_loader_keys(config))

    def config(self) -> PreTrainedConfig:
        """A fresh one, since a network keeps and changes it."""
        kind = self.kind.config_class
        assert kind is not None
        values, text = self.values, self.values.get("text_config")
        if isinstance(text, Mapping) and text.get("model_type") == kind.model_type:
            values = text  # A text-only class, named in a multimodal config.
        with blaming_transformers("reading its config"):
            # As Transformers reads a file, in which infinity has a spelling of its own.
            return kind.from_dict(kind._decode_special_floats(_without_loader_keys(values)))

    def skeleton(self, attention: str) -> PreTrainedModel:
        """On the meta device, so it takes no memory."""
        config = self.config()
        config._attn_implementation, config._experts_implementation = attention, "eager"
        creation: Callable[[], contextlib.AbstractContextManager[None]]
        creation = initialization.meta_device_safe_creation_ops
        with blaming_transformers("building it"), torch.device("meta"), creation():
            network = self.kind(config)
        network.train(False)
        return network

    def load(
        self, tensors: Mapping[str, StoredTensor], dtype: torch.dtype, *, is_complete: bool
    ) -> PreTrainedModel:
        """In host memory, with eager attention. Transformers renames and merges the tensors."""
        load: Callable[..., object] = self.kind.from_pretrained
        with blaming_transformers("loading its weights"):
            loaded = load(
                None,
                config=self.config(),
                state_dict={name: _Unread(tensor) for name, tensor in tensors.items()},
                dtype=dtype,
                attn_implementation="eager",
                use_kernels=False,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        assert isinstance(loaded, tuple)
        network, report = loaded
        assert isinstance(network, PreTrainedModel)
        advice = "check that the config and the weights are of the same model"
        for name, found, needed in sorted(report["mismatched_keys"]):
            raise DefinitionError(
                f"the tensor {name!r} has shape {tuple(found)}, but the config implies "
                f"{tuple(needed)}; {advice}"
            )
        if is_complete and (missing := report["missing_keys"]):
            raise DefinitionError(f"the tensor {min(missing)!r} is missing; {advice}")
        return network.requires_grad_(False)


def named_tensors(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """Its own parameters and buffers, without those of its children."""
    parameters, buffers = (
        module.named_parameters(recurse=False),
        module.named_buffers(recurse=False),
    )
    return list(itertools.chain(parameters, buffers))


def updatable_tensors(network: PreTrainedModel) -> dict[str, Tensor]:
    """Its parameters, each under one name, and the buffers of floats that a checkpoint holds."""
    stored = network.state_dict(keep_vars=True)
    buffers = [(n, b) for n, b in network.named_buffers() if n in stored and b.is_floating_point()]
    return dict([*network.named_parameters(), *buffers])


@dataclass(frozen=True)
class _Unread:
    """Transformers reads a tensor by slicing it, as it does those of a safetensors file."""

    tensor: StoredTensor

    def __getitem__(self, whole: EllipsisType) -> Tensor:
        return torch.from_numpy(self.tensor.read_float32())


def _without_loader_keys(config: JsonObject) -> dict[str, Json]:
    """A deep copy."""

    def copy(value: Json) -> Json:
        if isinstance(value, Mapping):
            return _without_loader_keys(value)
        return [copy(item) for item in value] if isinstance(value, list) else value

    return {key: copy(value) for key, value in config.items() if not _LOADER_KEYS.fullmatch(key)}
