"""Finds the family of a checkpoint."""

from collections.abc import Callable, Mapping

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.errors import CheckpointError
from tokenmill.models.decoder import DecoderSpec
from tokenmill.models.llama import llama
from tokenmill.models.settings import Settings
from tokenmill.models.weights import Weights

FAMILIES: Mapping[str, Callable[[Settings, Weights], DecoderSpec]] = {
    "LlamaForCausalLM": llama,
}


def describe_model(checkpoint: Checkpoint) -> DecoderSpec:
    """Check the config and the tensors' shapes, without reading any weight."""
    config = Settings(checkpoint.name, checkpoint.config)
    architecture = _architecture(config)
    if architecture not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name}: the architecture {architecture!r} is not supported; "
            f"tokenmill runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[architecture](config, Weights(checkpoint))


def _architecture(config: Settings) -> str:
    match config.get("architectures"), config.get("model_type"):
        case [str(name), *_], _:
            return name
        case _, str(kind):
            return next((name for name in FAMILIES if name.lower() == f"{kind}forcausallm"), kind)
    raise config.refuse("architectures", "a list of class names")
