"""Finds the family of a checkpoint."""

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config.args import RunnerName
from tokenmill.errors import CheckpointError
from tokenmill.models.families.llama import Llama
from tokenmill.models.settings import Settings
from tokenmill.models.spec import ModelSpec
from tokenmill.models.transformer import Transformer
from tokenmill.models.weights import Weights

FAMILIES = {"LlamaForCausalLM": Llama}


def describe_model(checkpoint: Checkpoint, runner: RunnerName = "auto") -> ModelSpec:
    """Check the config and the tensors' shapes, without reading any weight."""
    config = Settings(checkpoint.name, checkpoint.config)
    architecture = _architecture(config)
    if architecture not in FAMILIES:
        raise CheckpointError(
            f"{checkpoint.name}: the architecture {architecture!r} is not supported; "
            f"tokenmill runs {', '.join(FAMILIES)}"
        )
    family = FAMILIES[architecture](config, Weights(checkpoint))
    stack = family.stack()
    head = family.head(stack.embedding.tokens)
    return Transformer(checkpoint.name, stack, head, stack.context_length)


def _architecture(config: Settings) -> str:
    match config.get("architectures"), config.get("model_type"):
        case [str(name), *_], _:
            return name
        case _, str(kind):
            return next((name for name in FAMILIES if name.lower() == f"{kind}forcausallm"), kind)
    raise config.refuse("architectures", "a list of class names")
