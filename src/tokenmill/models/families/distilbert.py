"""DistilBERT: BERT without token types, under other names."""

from typing import ClassVar

from tokenmill.backends.ops import AttentionSpec, MlpSpec
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Encoder
from tokenmill.models.heads import Dense, PoolerSpec
from tokenmill.models.stack import EncoderSpec
from tokenmill.models.weights import Weights

_EPS = 1e-12


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {"hidden_dim": common["intermediate_size"]}


class DistilBert(Encoder):
    defaults: ClassVar[JsonObject] = {"vocab_size": 30_522}
    gguf = GgufArchitecture(
        "bert",
        "distilbert",
        "DistilBertModel",
        config=_gguf_config,
        block={
            "attn_q": "attention.q_lin",
            "attn_k": "attention.k_lin",
            "attn_v": "attention.v_lin",
            "attn_output": "attention.out_lin",
            "attn_output_norm": "sa_layer_norm",
            "ffn_up": "ffn.lin1",
            "ffn_down": "ffn.lin2",
            "layer_output_norm": "output_layer_norm",
        },
        outer={
            "token_embd": "embeddings.word_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_embd_norm": "embeddings.LayerNorm",
            "cls": "pre_classifier",
            "cls.output": "classifier",
        },
        layers="transformer.layer",
        is_encoder=True,
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        names = {"hidden_size": "dim", "num_attention_heads": "n_heads"}
        config = config.with_aliases(names | {"num_hidden_layers": "n_layers"})
        super().__init__(config, weights)
        self.body = weights.body("distilbert")
        self.width, self.heads = self.width_and_heads("dim", "n_heads")

    def stack(self) -> EncoderSpec:
        config, width, tables = self.config, self.width, self.body.under("embeddings")
        context = config.count("max_position_embeddings", 512)
        embedding = EmbeddingSpec(
            tokens=self.token_table(tables, "word_embeddings", width),
            positions=tables.table("position_embeddings", context, width),
            norm=tables.layer_norm("LayerNorm", width, _EPS),
        )
        layers = range(config.count("n_layers", 6))
        blocks = [self.block(self.body.under(f"transformer.layer.{index}")) for index in layers]
        return EncoderSpec(context, embedding, blocks)

    def block(self, layer: Weights) -> BlockSpec:
        width, inner = self.width, self.config.count("hidden_dim", 3072)
        head_dim, own = width // self.heads, layer.under("attention")
        return BlockSpec(
            qkv=[own.linear(f"{name}_lin", width, width, bias=True) for name in "qkv"],
            attention=AttentionSpec(self.heads, self.heads, head_dim, head_dim**-0.5, causal=False),
            output=own.linear("out_lin", width, width, bias=True),
            attention_norm=layer.layer_norm("sa_layer_norm", width, _EPS),
            mlp=MlpSpec(
                gate=None,
                up=layer.linear("ffn.lin1", inner, width, bias=True),
                down=layer.linear("ffn.lin2", width, inner, bias=True),
                activation=self.config.choice("activation", ACTIVATIONS, "gelu"),
            ),
            mlp_norm=layer.layer_norm("output_layer_norm", width, _EPS),
        )

    def classifier(self, width: int, num_labels: int) -> PoolerSpec:
        hidden = Dense(self.weights.linear("pre_classifier", width, width, bias=True), "relu")
        return PoolerSpec("first", [hidden, *self.token_classifier(width, num_labels)])
