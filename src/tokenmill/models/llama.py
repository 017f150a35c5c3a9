"""Llama 2 and 3, SmolLM2, and the others that declare `LlamaForCausalLM`."""

from tokenmill.backends.ops import AttentionSpec
from tokenmill.models.decoder import BlockSpec, DecoderSpec
from tokenmill.models.rotary import read_rotary
from tokenmill.models.settings import Settings
from tokenmill.models.weights import Weights


def llama(config: Settings, weights: Weights) -> DecoderSpec:
    config.require("hidden_act", "silu", "swish")
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    vocab = config.count("vocab_size", 32_000)
    hidden = config.count("hidden_size", 4096)
    inner = config.count("intermediate_size", 11_008)
    heads = config.count("num_attention_heads", 32)
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"a divisor of {heads}")

    def block(layer: Weights) -> BlockSpec:
        return BlockSpec(
            attention=AttentionSpec(heads, kv_heads, head_dim, scale=head_dim**-0.5),
            attention_norm=layer("input_layernorm", hidden),
            qkv=(
                layer("self_attn.q_proj", heads * head_dim, hidden),
                layer("self_attn.k_proj", kv_heads * head_dim, hidden),
                layer("self_attn.v_proj", kv_heads * head_dim, hidden),
            ),
            output=layer("self_attn.o_proj", hidden, heads * head_dim),
            mlp_norm=layer("post_attention_layernorm", hidden),
            gate=layer("mlp.gate_proj", inner, hidden),
            up=layer("mlp.up_proj", inner, hidden),
            down=layer("mlp.down_proj", hidden, inner),
        )

    tied = config.flag("tie_word_embeddings", False)
    # A writer keeps one name of a shared tensor, and safetensors' own keeps the head's.
    only_head = tied and "lm_head" in weights and "model.embed_tokens" not in weights
    embedding = weights("lm_head" if only_head else "model.embed_tokens", vocab, hidden)
    layers = range(config.count("num_hidden_layers", 32))
    return DecoderSpec(
        context_length=config.count("max_position_embeddings", 2048),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        embedding=embedding,
        blocks=[block(weights.under(f"model.layers.{index}")) for index in layers],
        rotary=read_rotary(config, head_dim),
        final_norm=weights("model.norm", hidden),
        head=embedding if tied else weights("lm_head", vocab, hidden),
    )
