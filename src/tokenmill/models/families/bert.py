"""The encoders: BERT, and RoBERTa and XLM-R, which count positions from their padding id."""

from collections.abc import Sequence
from typing import ClassVar

from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Encoder
from tokenmill.models.heads import Dense, PoolerSpec
from tokenmill.models.stack import EncoderSpec
from tokenmill.models.weights import Weights


class Bert(Encoder):
    defaults: ClassVar[JsonObject] = {"vocab_size": 30_522}
    body_name = "bert"
    projections: ClassVar[Sequence[str]] = "self.query", "self.key", "self.value", "output.dense"
    attention_norm_parent = "attention.output"
    # The converter cuts off the unused positions of RoBERTa and XLM-R, which makes them BERTs.
    gguf = GgufArchitecture(
        "bert",
        "bert",
        "BertModel",
        block={
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
        outer={
            "token_embd": "embeddings.word_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_embd_norm": "embeddings.LayerNorm",
            "cls": "pooler.dense",
            "cls.output": "classifier",
        },
        layers="encoder.layer",
        only_with="token_types.weight",
        is_encoder=True,
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        config.require("add_cross_attention", False)
        self.body = weights.body(self.body_name)
        self.width, self.heads = self.width_and_heads("hidden_size", "num_attention_heads")

    def stack(self) -> EncoderSpec:
        config, width, tables = self.config, self.width, self.body.under("embeddings")
        positions = range(self.first_position(), config.count("max_position_embeddings", 512))
        if not positions:
            raise config.refuse("max_position_embeddings", f"more than {positions.start}")
        embedding = EmbeddingSpec(
            tokens=self.token_table(tables, "word_embeddings", width),
            positions=views.rows(
                tables.table("position_embeddings", positions.stop, width), positions
            ),
            types=self.token_types(tables),
            norm=self.norm(tables),
        )
        layers = range(config.count("num_hidden_layers", 12))
        blocks = [self.block(self.body.under(f"encoder.layer.{index}")) for index in layers]
        return EncoderSpec(len(positions), embedding, blocks)

    def first_position(self) -> int:
        return 0

    def token_types(self, tables: Weights) -> StoredTensor | None:
        count = self.config.count("type_vocab_size", 2)
        return tables.table("token_type_embeddings", count, self.width)

    def block(self, layer: Weights) -> BlockSpec:
        width, inner = self.width, self.config.count("intermediate_size", 3072)
        head_dim, own = width // self.heads, layer.under("attention")
        *qkv, output = (own.linear(name, width, width, bias=True) for name in self.projections)
        return BlockSpec(
            qkv=qkv,
            attention=AttentionSpec(self.heads, self.heads, head_dim, head_dim**-0.5, causal=False),
            output=output,
            attention_norm=self.norm(layer.under(self.attention_norm_parent)),
            mlp=MlpSpec(
                gate=None,
                up=layer.linear("intermediate.dense", inner, width, bias=True),
                down=layer.linear("output.dense", width, inner, bias=True),
                activation=self.config.choice("hidden_act", ACTIVATIONS, "gelu"),
            ),
            mlp_norm=self.norm(layer.under("output")),
        )

    def norm(self, parent: Weights) -> NormSpec:
        eps = self.config.number("layer_norm_eps", 1e-12)
        return parent.layer_norm("LayerNorm", self.width, eps)

    def classifier(self, width: int, num_labels: int) -> PoolerSpec:
        hidden = self.body.linear("pooler.dense", width, width, bias=True)
        labels = self.token_classifier(width, num_labels)
        return PoolerSpec("first", [Dense(hidden, "tanh"), *labels])


class Roberta(Bert):
    defaults: ClassVar[JsonObject] = {"vocab_size": 50_265}
    body_name = "roberta"

    def first_position(self) -> int:
        return self.config.count("pad_token_id", 1, least=0) + 1

    def classifier(self, width: int, num_labels: int) -> PoolerSpec:
        hidden = self.weights.linear("classifier.dense", width, width, bias=True)
        labels = self.weights.linear("classifier.out_proj", num_labels, width, bias=True)
        return PoolerSpec("first", [Dense(hidden, "tanh"), Dense(labels)])


class XLMRoberta(Roberta):
    defaults: ClassVar[JsonObject] = Bert.defaults
