"""The multi-token prediction layer of DeepSeek V3 and GLM, which follows the model's last layer."""

from collections.abc import Mapping

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.models.blocks import BlockSpec, SequentialBlock
from tokenmill.models.draft_head import DraftHeadSpec
from tokenmill.models.families.llama import Llama
from tokenmill.models.heads import HeadSpec

_IN_GGUF = "nextn"
"""The layer's module in a GGUF file, whose names cannot depend on the number of layers."""


def gguf_nextn(block: Mapping[str, str]) -> Mapping[str, str]:
    """`GgufArchitecture.nextn`, from its `block`."""
    names = {**block, **{f"nextn.{n}": n for n in ("eh_proj", "enorm", "hnorm", "embed_tokens")}}
    names |= {f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("norm", "head")}
    return {role: f"{_IN_GGUF}.{name}" for role, name in names.items()}


class WithNextn(Llama):
    def mtp_head(self, embedding: StoredTensor, head: HeadSpec) -> DraftHeadSpec:
        """The layer also stores copies of the model's embedding and head, which are not read."""
        module = _IN_GGUF if _IN_GGUF in self.weights else f"model.layers.{self.num_layers}"
        layer, width = self.mtp_weights(module, "eh_proj.weight"), self.width
        block = self.decoder_layer(layer, self.num_layers)
        block = block.as_block() if isinstance(block, BlockSpec) else block
        assert isinstance(block, SequentialBlock)
        return DraftHeadSpec.multi_token(
            embedding,
            (self.norm(layer, "enorm", width), self.norm(layer, "hnorm", width)),
            layer.linear("eh_proj", width, 2 * width),
            block,
            self.norm(layer, "shared_head.norm", width),
            head,
        )
