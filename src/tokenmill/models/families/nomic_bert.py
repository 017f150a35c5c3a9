"""nomic-embed: BERT with rotary positions, a gated MLP and no biases."""

from typing import ClassVar

from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec, RotarySpec
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.families.bert import Bert
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.rotary import Rotary, read_rotary, rope_section
from tokenmill.models.stack import EncoderSpec
from tokenmill.models.weights import Weights, split

_OWN_CODE = "modeling_hf_nomic_bert.NomicBertModel"
"""Published configs name this class, which computes what Transformers' own does."""
_NOMIC_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_FIXED_IN_TRANSFORMERS: JsonObject = {
    "moe_every_n_layers": 0,
    "activation_function": "swiglu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}


class NomicBert(Bert):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 30_528,
        "max_position_embeddings": 2048,
        "rope_theta": 1000.0,
    }
    gguf = GgufArchitecture(
        "nomic-bert",
        "nomic_bert",
        "NomicBertModel",
        block={
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "ffn_up": "mlp.fc11",
            "ffn_gate": "mlp.fc12",
            "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
        outer={
            "token_embd": "embeddings.word_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "token_embd_norm": "emb_ln",
        },
        layers="encoder.layers",
        is_encoder=True,
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        for key, value in _FIXED_IN_TRANSFORMERS.items():
            config.require(key, value)
        super().__init__(config.with_aliases(_NOMIC_KEYS), weights)
        self.body = weights.body("nomic_bert", "bert")
        self.head_dim = self.config.count("head_dim", self.width // self.heads)

    def stack(self) -> EncoderSpec:
        config, width, tables = self.config, self.width, self.body.under("embeddings")
        embedding = EmbeddingSpec(
            tokens=self.token_table(tables, "word_embeddings", width),
            types=self.token_types(tables),
            norm=self._norm(self.body, "emb_ln"),
        )
        rotary, layers = self._rotary(), range(config.count("num_hidden_layers", 12))
        blocks = [self._block(self.body.under(f"encoder.layers.{i}"), rotary.spec) for i in layers]
        return EncoderSpec(rotary.context_length, embedding, blocks)

    def own_code(self) -> Json:
        code = super().own_code()
        return None if str(code).endswith(_OWN_CODE) else code

    def _rotary(self) -> Rotary:
        """Dynamic scaling starts beyond the trained length, which is where the context ends."""
        rope = rope_section(self.config)
        if rope.get("rope_type", rope.get("type")) == "dynamic":
            rope = rope.with_values({"rope_type": "default"})
        return read_rotary(self.config, self.head_dim, rope)

    def _block(self, layer: Weights, rotary: RotarySpec) -> BlockSpec:
        width, heads, head_dim = self.width, self.heads, self.head_dim
        inner, size = self.config.count("intermediate_size", 3072), heads * head_dim
        return BlockSpec(
            qkv=split(layer.linear("attn.Wqkv", 3 * size, width), size, size, size),
            attention=AttentionSpec(heads, heads, head_dim, head_dim**-0.5, causal=False),
            rotary=rotary,
            output=layer.linear("attn.out_proj", width, size),
            attention_norm=self._norm(layer, "norm1"),
            mlp=MlpSpec(
                gate=layer.linear("mlp.fc12", inner, width),
                up=layer.linear("mlp.fc11", inner, width),
                down=layer.linear("mlp.fc2", width, inner),
                activation=self.config.choice("hidden_act", ACTIVATIONS, "silu"),
            ),
            mlp_norm=self._norm(layer, "norm2"),
        )

    def _norm(self, parent: Weights, module: str) -> NormSpec:
        return parent.layer_norm(module, self.width, self.config.number("layer_norm_eps", 1e-12))
