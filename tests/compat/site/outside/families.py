from dataclasses import replace

from outside import calls
from tokenmill.models import (
    AttentionSpec,
    BlockSpec,
    DecoderSpec,
    EmbeddingSpec,
    Family,
    Llama,
    MlpSpec,
    read_rotary,
)


class Edited(Llama):
    """The first layer has a window of 8, and the others have no rotary embedding."""

    def block(self, layer, index):
        calls["block"] += 1
        block = super().block(layer, index)
        if index == 0:
            return replace(block, attention=replace(block.attention, window=8))
        return replace(block, rotary=None)


class Scratch(Family):
    """Llama's tensors, with an attention scale of 1/8 and each layer's output halved."""

    def stack(self):
        calls["stack"] += 1
        config, body = self.config, self.weights.body("model")
        width, inner = config.count("hidden_size"), config.count("intermediate_size")
        heads, kv_heads = config.count("num_attention_heads"), config.count("num_key_value_heads")
        size, eps = width // heads, config.number("rms_norm_eps")
        rotary = read_rotary(config, size)

        def block(layer):
            widths = {"q": width, "k": kv_heads * size, "v": kv_heads * size}
            gate, up = (layer.linear(f"mlp.{name}_proj", inner, width) for name in ("gate", "up"))
            return BlockSpec(
                layer.rms_norm("input_layernorm", width, eps),
                [layer.linear(f"self_attn.{name}_proj", n, width) for name, n in widths.items()],
                AttentionSpec(heads, kv_heads, size, 0.125),
                layer.linear("self_attn.o_proj", width, width),
                mlp_norm=layer.rms_norm("post_attention_layernorm", width, eps),
                mlp=MlpSpec(gate, up, layer.linear("mlp.down_proj", width, inner), "silu"),
                rotary=rotary.spec,
            )

        return DecoderSpec(
            rotary.context_length,
            EmbeddingSpec(self.token_table(body, "embed_tokens", width)),
            [block(body.under(f"layers.{i}")) for i in range(config.count("num_hidden_layers"))],
            body.rms_norm("norm", width, eps),
            residual_scale=0.5,
        )
