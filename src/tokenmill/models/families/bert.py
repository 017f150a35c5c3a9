"""The encoders: BERT, and RoBERTa and XLM-R, which count positions from their padding id."""

from typing import ClassVar

from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Family
from tokenmill.models.heads import Dense, PoolerSpec
from tokenmill.models.stack import EncoderSpec
from tokenmill.models.weights import Weights


class Bert(Family):
    defaults: ClassVar[JsonObject] = {"vocab_size": 30_522}
    body_name = "bert"

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        config.require("add_cross_attention", False)
        self.body = weights.body(self.body_name)
        self.width = config.count("hidden_size", 768)
        self.heads = config.count("num_attention_heads", 12)
        if self.width % self.heads:
            raise config.refuse("num_attention_heads", f"a divisor of {self.width}")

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
            types=tables.table("token_type_embeddings", config.count("type_vocab_size", 2), width),
            norm=self.norm(tables),
        )
        layers = range(config.count("num_hidden_layers", 12))
        blocks = [self.block(self.body.under(f"encoder.layer.{index}")) for index in layers]
        return EncoderSpec(len(positions), embedding, blocks)

    def first_position(self) -> int:
        return 0

    def block(self, layer: Weights) -> BlockSpec:
        width, inner = self.width, self.config.count("intermediate_size", 3072)
        head_dim, own = width // self.heads, layer.under("attention.self")
        return BlockSpec(
            qkv=[own.linear(name, width, width, bias=True) for name in ("query", "key", "value")],
            attention=AttentionSpec(self.heads, self.heads, head_dim, head_dim**-0.5, causal=False),
            output=layer.linear("attention.output.dense", width, width, bias=True),
            attention_norm=self.norm(layer.under("attention.output")),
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
        labels = self.weights.linear("classifier", num_labels, width, bias=True)
        return PoolerSpec("first", [Dense(hidden, "tanh"), Dense(labels)])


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
