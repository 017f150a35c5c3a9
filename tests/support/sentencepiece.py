"""A small tokenizer built as Llama 2's is: `▁` for a space, byte fallback, and BOS in front."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, processors

LLAMA_DECODER = [
    decoders.Replace("▁", " "),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.Strip(" ", 1, 0),
]


def sentencepiece_tokenizer(decoder=None):
    merges = [("▁", "▁"), ("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "é")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "é", *string.ascii_letters, *("".join(pair) for pair in merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoder or decoders.Sequence(LLAMA_DECODER)
    return tokenizer
