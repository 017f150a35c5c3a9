"""GPT-2: learned positions, LayerNorm, biases everywhere, and no gate."""

from collections.abc import Sequence
from typing import ClassVar

from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec, Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Family
from tokenmill.models.heads import Dense
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.weights import Weights, split


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    eps = settings.number("attention.layer_norm_epsilon")
    return {"n_inner": common["intermediate_size"], "layer_norm_epsilon": eps}


class GPT2(Family):
    defaults: ClassVar[JsonObject] = {"vocab_size": 50_257, "tie_word_embeddings": True}
    gguf = GgufArchitecture(
        "gpt2",
        "gpt2",
        "GPT2LMHeadModel",
        config=_gguf_config,
        # The converter transposed the matrices, and they stay so: quantized groups lie along rows.
        block={
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        outer={
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        layers="transformer.h",
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config.require("add_cross_attention", False)
        self.width = config.count("hidden_size", config.count("n_embd", 768))
        self.heads = config.count("num_attention_heads", config.count("n_head", 12))
        if self.width % self.heads:
            raise config.refuse("n_head", f"a divisor of {self.width}")

    def stack(self) -> DecoderSpec:
        config, body = self.config, self.weights.body("transformer")
        context = config.count("max_position_embeddings", config.count("n_positions", 1024))
        layers = range(config.count("num_hidden_layers", config.count("n_layer", 12)))
        tokens = self.token_table(body, "wte", self.width)
        return DecoderSpec(
            context_length=context,
            embedding=EmbeddingSpec(tokens, positions=body.table("wpe", context, self.width)),
            blocks=[self.block(body.under(f"h.{index}"), index) for index in layers],
            final_norm=self.norm(body, "ln_f"),
        )

    def block(self, layer: Weights, index: int) -> BlockSpec:
        config, width, head_dim = self.config, self.width, self.width // self.heads
        inner = config.count("n_inner", 4 * width)
        scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        # Conv1D stores [inputs, outputs], but GGUF and quantizers turn it into a linear layer.
        is_linear = layer.shape_of("attn.c_attn.weight") == (3 * width, width)

        def linear(module: str, outputs: int, inputs: int) -> Projection:
            if is_linear:
                return layer.linear(module, outputs, inputs, bias=True)
            weight = views.transposed(layer.table(module, inputs, outputs))
            return layer.projection(module, weight, bias=True)

        return BlockSpec(
            attention_norm=self.norm(layer, "ln_1"),
            qkv=split(linear("attn.c_attn", 3 * width, width), width, width, width),
            attention=AttentionSpec(self.heads, self.heads, head_dim, scale),
            output=linear("attn.c_proj", width, width),
            mlp_norm=self.norm(layer, "ln_2"),
            mlp=MlpSpec(
                gate=None,
                up=linear("mlp.c_fc", inner, width),
                down=linear("mlp.c_proj", width, inner),
                activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
            ),
        )

    def token_classifier(self, width: int, num_labels: int) -> Sequence[Dense]:
        return [Dense(self.weights.linear("classifier", num_labels, width, bias=True))]

    def norm(self, parent: Weights, module: str) -> NormSpec:
        return parent.layer_norm(module, self.width, self.config.number("layer_norm_epsilon", 1e-5))
