"""Whisper: an encoder over 30 seconds of sound, and a decoder that attends to its output."""

from typing import ClassVar, Literal

from tokenmill.backends.ops import AttentionSpec, MlpSpec, NormSpec, Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.config.sections import SpeechConfig
from tokenmill.errors import ConfigError
from tokenmill.models.blocks import Block, MixerBlock, SequentialBlock
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Family
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.heads import HeadSpec
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.mixers.cross_attention import CrossAttention, TextAttention
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.towers.speech import SpeechTower, convolution
from tokenmill.models.weights import Weights

_Half = Literal["encoder", "decoder"]


class Whisper(Family):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 51_865,
        "d_model": 384,
        "tie_word_embeddings": True,
    }
    needs_tower = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config = self.config
        if weights.headless:
            raise ConfigError(
                f"{weights.checkpoint.name} transcribes speech, so runner cannot be 'pooling'"
            )
        self.width, self.body = config.count("d_model"), weights.body("model")
        mels, rows = config.count("num_mel_bins", 80), config.count("max_source_positions", 1500)
        self.speech = SpeechConfig(mels, rows)

    def stack(self) -> DecoderSpec:
        config, own = self.config, self.body.under("decoder")
        context, layers = config.count("max_target_positions", 448), self._layers("decoder")
        positions = own.table("embed_positions", context, self.width)
        embedding = EmbeddingSpec(
            self.token_table(own, "embed_tokens", self.width),
            positions=views.after_zeros(positions, self.speech.text_start),
        )
        blocks = [block for layer in layers for block in self._decoder_blocks(layer)]
        return DecoderSpec(context, embedding, blocks, self._norm(own, "layer_norm"))

    def head(self, embedding: StoredTensor) -> HeadSpec:
        if self.config.flag("tie_word_embeddings"):
            return HeadSpec(Projection(embedding))
        return HeadSpec(self.weights.linear("proj_out", embedding.shape[0], self.width))

    def tower(self) -> SpeechTower:
        own, speech, width = self.body.under("encoder"), self.speech, self.width
        blocks = [
            self._with_mlp(
                "encoder",
                layer,
                "self_attn",
                Attention(*self._heads("encoder", layer, "self_attn")),
            )
            for layer in self._layers("encoder")
        ]
        return SpeechTower(
            blocks,
            self._norm(own, "layer_norm"),
            max_patches=speech.num_rows,
            max_tokens=speech.num_rows,
            images=None,
            speech=speech,
            first=convolution(own, "conv1", width, speech.num_mels),
            second=convolution(own, "conv2", width, width),
            positions=own.table("embed_positions", speech.num_rows, width),
        )

    def _layers(self, half: _Half) -> list[Weights]:
        count = self.config.count(f"{half}_layers", 4)
        return [self.body.under(f"{half}.layers.{index}") for index in range(count)]

    def _decoder_blocks(self, layer: Weights) -> list[Block]:
        name, rows = layer.prefix, self.speech.num_rows
        own = TextAttention(*self._heads("decoder", layer, "self_attn"), cache_name=name)
        cross = CrossAttention(
            *self._heads("decoder", layer, "encoder_attn"), cache_name=name, length=rows
        )
        return [
            MixerBlock(self._norm(layer, "self_attn_layer_norm"), own),
            self._with_mlp("decoder", layer, "encoder_attn", cross),
        ]

    def _with_mlp(self, half: _Half, layer: Weights, module: str, mixer: Attention) -> Block:
        inner = self.config.count(f"{half}_ffn_dim", 1536)
        mlp = MlpSpec(
            gate=None,
            up=layer.linear("fc1", inner, self.width, bias=True),
            down=layer.linear("fc2", self.width, inner, bias=True),
            activation=self.config.choice("activation_function", ACTIVATIONS, "gelu"),
        )
        norms = self._norm(layer, f"{module}_layer_norm"), self._norm(layer, "final_layer_norm")
        return SequentialBlock(norms[0], mixer, norms[1], Mlp(mlp))

    def _heads(
        self, half: _Half, layer: Weights, module: str
    ) -> tuple[list[Projection], AttentionSpec, Projection]:
        """The first fields of an `Attention`."""
        key, width, own = f"{half}_attention_heads", self.width, layer.under(module)
        if width % (heads := self.config.count(key, 6)):
            raise self.config.refuse(key, f"a divisor of {width}")
        names, dim = ("q", "k", "v", "out"), width // heads
        *qkv, output = (own.linear(f"{n}_proj", width, width, bias=n != "k") for n in names)
        return qkv, AttentionSpec(heads, heads, dim, dim**-0.5, causal=half == "decoder"), output

    def _norm(self, parent: Weights, module: str) -> NormSpec:
        return parent.layer_norm(module, self.width, 1e-5)
