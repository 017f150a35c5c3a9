"""Gives a model the draft head that `speculative_config` asks for."""

import hashlib
from dataclasses import replace

from tokenmill.backends.batch import MROPE_POSITIONS
from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.config.sections import ModelSource
from tokenmill.config.speculation import DraftHeadConfig, Speculation
from tokenmill.errors import ConfigError
from tokenmill.models.heads import HeadSpec
from tokenmill.models.registry import family_of
from tokenmill.models.spec import ModelSpec
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.transformer import Transformer


def with_draft_head(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    config: Speculation | None,
    source: ModelSource,
) -> tuple[Checkpoint, ModelSpec]:
    """The checkpoint's digests then cover the head, since packed weights and KV entries hold it."""
    if not isinstance(config, DraftHeadConfig) or spec.task != "generate":
        return checkpoint, spec
    if not isinstance(spec, Transformer):
        raise ConfigError(
            f"speculative_config: the method {config.method!r} needs one of tokenmill's own "
            f"families, which {checkpoint.name} is not"
        )
    assert isinstance(spec.stack, DecoderSpec)
    assert isinstance(spec.head, HeadSpec)
    own, unadapted = checkpoint, replace(spec.head.projection, origin=None)
    head = replace(spec.head, projection=unadapted)
    if config.method == "eagle3":
        from tokenmill.models.families.eagle3 import read_eagle3

        assert config.model is not None
        tensors_only = replace(source.draft_options, skips_tokenizer=True)
        own = open_checkpoint(
            config.model, config.revision, source.load_format, options=tensors_only
        )
        draft_head = read_eagle3(own, spec.stack, head)
    elif config.model in (None, checkpoint.name):
        draft_head = family_of(checkpoint).mtp_head(spec.stack.embedding.tokens, head)
    else:
        raise ConfigError(
            f"speculative_config: the method 'mtp' uses the head in {checkpoint.name} itself; "
            "remove model"
        )
    if inputs := [given.name for given in draft_head.mixer.inputs if given not in MROPE_POSITIONS]:
        raise ConfigError(f"speculative_config: a draft head cannot have the input {inputs[0]}")

    def joined(*digests: str) -> str:
        return hashlib.sha256(repr((config.method, digests)).encode()).hexdigest()

    both = replace(
        checkpoint,
        identity=joined(checkpoint.identity, own.identity),
        digest=lambda folder=None: joined(checkpoint.digest(folder), own.digest(folder)),
    )
    return both, replace(spec, draft_head=draft_head)
