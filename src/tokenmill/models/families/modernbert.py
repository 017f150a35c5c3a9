"""ModernBERT: a pre-norm encoder with rotary positions, whose layers mostly see nearby tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec, Pooling, RotarySpec, Sight, T
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.pooling import classifier_pooling
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, BlockBuilder, Layer, SequentialBlock, Stream
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Encoder
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.heads import Dense, PoolerSpec
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import Step
from tokenmill.models.rotary import read_rotary
from tokenmill.models.stack import EncoderSpec
from tokenmill.models.weights import Weights, split

_FULL, _LOCAL = "full_attention", "sliding_attention"
_POOLINGS: dict[str, Pooling] = {"cls": "first", "mean": "mean"}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    pattern, window = "attention.sliding_window_pattern", "attention.sliding_window"
    is_listed = isinstance(settings.get(pattern), list)
    period = 1 if is_listed or not settings.get(window) else settings.count(pattern, 3)
    return {
        "norm_eps": common["layer_norm_eps"],
        "norm_bias": settings.has_tensor("ffn_norm.bias"),
        "hidden_activation": settings.text("hidden_activation", "gelu"),
        "local_attention": settings.optional_count(window),
        "global_attn_every_n_layers": period,
        "layer_types": [*settings.layer_types(period)] if is_listed else None,
        "rope_parameters": {_FULL: common["rope_parameters"]},
        "local_rope_theta": settings.optional_number("rope.freq_base_swa"),
        "classifier_pooling": classifier_pooling(settings),
        "classifier_activation": settings.optional("classifier.activation", str),
        "classifier_bias": "cls.bias" in settings.tensor_names,
    }


@dataclass(frozen=True)
class FirstBlock(Block):
    """Its input is the embedding, which has just been normalized."""

    mixer: Attention
    mlp_norm: NormSpec
    mlp: Mlp

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        mixer, mlp_norm = builder.mixer(self.mixer), builder.ops.add_norm(self.mlp_norm)
        mlp, finish = self.mlp.build(builder.ops), builder.sum_ranks()

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            x, residual = mixer(stream.residual, step, stream.residual)
            x, residual = mlp_norm(finish(x), residual)
            return Stream(residual, finish(mlp(x, builder.lora_slots(step))))

        return layer


class ModernBert(Encoder):
    defaults: ClassVar[JsonObject] = {"vocab_size": 50_368, "max_position_embeddings": 8192}
    gguf = GgufArchitecture(
        "modern-bert",
        "modernbert",
        "ModernBertModel",
        config=_gguf_config,
        block={
            "attn_norm": "attn_norm",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.Wo",
            "ffn_norm": "mlp_norm",
            "ffn_up": "mlp.Wi",
            "ffn_down": "mlp.Wo",
        },
        outer={
            "token_embd": "embeddings.tok_embeddings",
            "token_embd_norm": "embeddings.norm",
            "output_norm": "final_norm",
            "output": "decoder",
            "cls": "head.dense",
            "cls.norm": "head.norm",
            "cls.output": "classifier",
        },
        layers="layers",
        is_encoder=True,
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        self.body = weights.body("model")
        self.width, self.heads = self.width_and_heads("hidden_size", "num_attention_heads")

    def stack(self) -> EncoderSpec:
        tables, rotaries = self.body.under("embeddings"), self._rotaries()
        tokens = self.token_table(tables, "tok_embeddings", self.width)
        blocks = [self._block(i, kind, rotaries[kind]) for i, kind in enumerate(self._kinds())]
        return EncoderSpec(
            self.config.count("max_position_embeddings"),
            EmbeddingSpec(tokens, norm=self._norm(tables, "norm")),
            blocks,
            self._norm(self.body, "final_norm"),
        )

    def classifier(self, width: int, num_labels: int) -> PoolerSpec:
        pooling = self.config.choice("classifier_pooling", _POOLINGS, "cls")
        return PoolerSpec(pooling, self.token_classifier(width, num_labels))

    def token_classifier(self, width: int, num_labels: int) -> Sequence[Dense]:
        hidden = Dense(
            self.weights.linear("head.dense", width, width, self.config.flag("classifier_bias")),
            self.config.choice("classifier_activation", ACTIVATIONS, "gelu"),
            self._norm(self.weights, "head.norm"),
        )
        return [hidden, *super().token_classifier(width, num_labels)]

    def _kinds(self) -> list[str]:
        config, layers = self.config, self.config.count("num_hidden_layers", 22)
        period = config.count("global_attn_every_n_layers", 3)
        kinds = config.items("layer_types", str)
        if kinds and (len(kinds) != layers or not {_FULL, _LOCAL}.issuperset(kinds)):
            raise config.refuse("layer_types", f"{layers} of {_FULL!r} or {_LOCAL!r}")
        return kinds or [_LOCAL if index % period else _FULL for index in range(layers)]

    def _rotaries(self) -> dict[str, RotarySpec]:
        config, by_kind = self.config, self.config.section("rope_parameters")
        if by_kind.values.keys() - {_FULL, _LOCAL}:
            raise config.refuse("rope_parameters", "a section for each kind of layer")

        def rotary(kind: str, theta: float) -> RotarySpec:
            rope = by_kind.section(kind).with_values(config.section("rope_scaling").values)
            rope = rope.with_defaults({"rope_theta": theta})
            return read_rotary(config, self.width // self.heads, rope).spec

        return {
            _FULL: rotary(_FULL, config.number("global_rope_theta", 160_000.0)),
            _LOCAL: rotary(_LOCAL, config.number("local_rope_theta", 10_000.0)),
        }

    def _block(self, index: int, kind: str, rotary: RotarySpec) -> Block:
        config, width, layer = self.config, self.width, self.body.under(f"layers.{index}")
        inner, bias = config.count("intermediate_size", 1152), config.flag("mlp_bias")
        gate, up = split(layer.linear("mlp.Wi", 2 * inner, width, bias), inner, inner)
        activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
        mlp = Mlp(MlpSpec(gate, up, layer.linear("mlp.Wo", width, inner, bias), activation))
        mixer, mlp_norm = self._attention(layer, kind, rotary), self._norm(layer, "mlp_norm")
        if index == 0:
            return FirstBlock(mixer, mlp_norm, mlp)
        return SequentialBlock(self._norm(layer, "attn_norm"), mixer, mlp_norm, mlp)

    def _attention(self, layer: Weights, kind: str, rotary: RotarySpec) -> Attention:
        config, width, head_dim = self.config, self.width, self.width // self.heads
        bias, shape = config.flag("attention_bias"), (self.heads, self.heads, head_dim)
        qkv = split(layer.linear("attn.Wqkv", 3 * width, width, bias), width, width, width)
        output = layer.linear("attn.Wo", width, width, bias)
        if kind == _FULL:
            return Attention(
                qkv, AttentionSpec(*shape, head_dim**-0.5, causal=False), output, rotary
            )
        # A token sees this many on each side.
        reach = config.count("sliding_window", config.count("local_attention", 128) // 2)
        spec = AttentionSpec(*shape, head_dim**-0.5, window=reach + 1)
        return Attention(qkv, spec, output, rotary, sight=Sight(ahead=reach))

    def _norm(self, parent: Weights, module: str) -> NormSpec:
        weight = parent.tensor(f"{module}.weight", self.width)
        bias = parent.bias(module, self.width, self.config.flag("norm_bias"))
        return NormSpec(weight, self.config.number("norm_eps", 1e-5), bias, centered=True)
