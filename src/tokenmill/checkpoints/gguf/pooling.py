"""What a GGUF file says of its pooling and its classification head, as config keys."""

import re
from collections.abc import Mapping

from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.gguf.header import Entry
from tokenmill.config.json import JsonObject

_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
"""llama.cpp's pooling types, under the names that sentence-transformers gives them."""
_LAST, _RANK = 3, 4


def task_config(
    settings: GgufSettings, architecture: GgufArchitecture, entries: Mapping[str, Entry]
) -> JsonObject:
    """A file with a head classifies. Any other embeds if it is an encoder, or asks for pooling."""
    name = architecture.class_name
    if not (architecture.is_encoder or settings.flag("attention.causal", True)):
        raise settings.error("its attention is not causal, which is not supported")
    hidden = entries.get("cls.weight")  # A masked language model may have this layer too.
    has_labels = "cls.output.weight" in entries or (hidden and len(set(hidden.shape)) > 1)
    if architecture.is_encoder and has_labels:
        return _classifier(settings, name.removesuffix("Model"), entries)
    pooling = settings.count("pooling_type", 0, least=0)
    if pooling and pooling not in _MODES:
        what = "ranks without an encoder's classification head" if pooling == _RANK else "is new"
        raise settings.error(f"its pooling_type is {pooling}, which {what}, and is not supported")
    if not (pooling or architecture.is_encoder):
        return {"architectures": [name]}
    embeds = re.sub("ForCausalLM|LMHeadModel|ForConditionalGeneration", "Model", name)
    if pooling == _LAST and not architecture.is_encoder:  # It is what any decoder does.
        return {"architectures": [embeds]}
    return {"architectures": [embeds], "gguf_pooling_mode": _MODES.get(pooling, "mean")}


def _classifier(settings: GgufSettings, stem: str, entries: Mapping[str, Entry]) -> JsonObject:
    if "cls.weight" not in entries or "cls.output.weight" not in entries:
        raise settings.error(
            "it has only one of the two layers of its classification head, so its scores would "
            "not be the model's. llama.cpp's converter drops BERT's pooler; use the safetensors"
        )
    shape = entries["cls.output.weight"].shape
    count = shape[0] if len(shape) > 1 else 1
    labels = settings.items("classifier.output_labels", str)
    if len(labels) not in (0, count):
        raise settings.refuse("classifier.output_labels", f"the names of {count} labels")
    return {
        "architectures": [f"{stem}ForSequenceClassification"],
        "num_labels": count,
        "id2label": {str(index): label for index, label in enumerate(labels)},
    }


def classifier_pooling(settings: GgufSettings) -> str:
    """Older files leave it out, and llama.cpp then takes the mean."""
    if (pooling := settings.count("classifier.pooling_type", 1)) not in _MODES:
        raise settings.refuse("classifier.pooling_type", "1 (the mean) or 2 (the first token)")
    return _MODES[pooling]
