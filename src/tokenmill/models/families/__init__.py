"""One module per family: its config keys and tensor names, in Transformers and in GGUF.

The tables name each family's class within this package, so that a start imports only its own.
"""

import importlib
from collections.abc import Mapping

from tokenmill.models.family import Family

FIRST_FAMILIES: Mapping[str, str] = {
    "LlamaForCausalLM": "llama.Llama",
    "MistralForCausalLM": "mistral.Mistral",
    "MixtralForCausalLM": "mistral.Mixtral",
    "Qwen2ForCausalLM": "qwen.Qwen2",
    "Qwen3ForCausalLM": "qwen.Qwen3",
    "Qwen3MoeForCausalLM": "qwen.Qwen3Moe",
    "Gemma2ForCausalLM": "gemma.Gemma2",
    "Gemma3ForCausalLM": "gemma.Gemma3",
    "Phi3ForCausalLM": "phi.Phi3",
    "GraniteForCausalLM": "granite.Granite",
    "GraniteMoeForCausalLM": "granite.GraniteMoe",
    "SmolLM3ForCausalLM": "smollm3.SmolLM3",
    "GPT2LMHeadModel": "gpt2.GPT2",
    "BertModel": "bert.Bert",
    "RobertaModel": "bert.Roberta",
    "XLMRobertaModel": "bert.XLMRoberta",
}
"""These win over a plug-in. The others do not, since a plug-in for one may be older than they."""

FAMILIES: Mapping[str, str] = {
    **FIRST_FAMILIES,
    "Lfm2ForCausalLM": "lfm2.Lfm2",
    "Lfm2MoeForCausalLM": "lfm2.Lfm2Moe",
    "Qwen2MoeForCausalLM": "qwen.Qwen2Moe",
    "Glm4MoeForCausalLM": "glm.Glm4Moe",
    "MiniMaxM2ForCausalLM": "minimax.MiniMaxM2",
    "GptOssForCausalLM": "gpt_oss.GptOss",
    "CohereForCausalLM": "cohere.Cohere",
    "Cohere2ForCausalLM": "cohere.Cohere2",
    "Gemma4ForCausalLM": "gemma4.family.Gemma4",
    "Gemma4UnifiedForCausalLM": "gemma4.family.Gemma4Unified",
    "DeepseekV3ForCausalLM": "deepseek.DeepseekV3",
    "Glm4MoeLiteForCausalLM": "deepseek.Glm4MoeLite",
    "Olmo2ForCausalLM": "olmo.Olmo2",
    "Olmo3ForCausalLM": "olmo.Olmo3",
    "MinistralForCausalLM": "mistral.Mistral",
    "Ministral3ForCausalLM": "ministral.Ministral3",
    "Mistral3ForConditionalGeneration": "ministral.Mistral3",
    "Qwen3_5ForCausalLM": "qwen3_5.Qwen35",
    "Qwen3_5MoeForCausalLM": "qwen3_5.Qwen35Moe",
    "Qwen3NextForCausalLM": "qwen3_5.Qwen3Next",
    "GraniteMoeHybridForCausalLM": "granite_hybrid.GraniteMoeHybrid",
    "NemotronHForCausalLM": "nemotron_h.NemotronH",
    "Qwen2VLForConditionalGeneration": "qwen_vl.Qwen2Vl",
    "Qwen2_5_VLForConditionalGeneration": "qwen_vl.Qwen25Vl",
    "Qwen3VLForConditionalGeneration": "qwen_vl.Qwen3Vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen_vl.Qwen3VlMoe",
    "Idefics3ForConditionalGeneration": "smolvlm.SmolVlm",
    "SmolVLMForConditionalGeneration": "smolvlm.SmolVlm",
    "DistilBertModel": "distilbert.DistilBert",
    "MPNetModel": "mpnet.MPNet",
    "ModernBertModel": "modernbert.ModernBert",
    "NomicBertModel": "nomic_bert.NomicBert",
    "WhisperForConditionalGeneration": "whisper.Whisper",
}
"""By one Transformers class of each. A family also runs those that differ only in `_CLASS`."""


def load_family(architecture: str) -> type[Family]:
    """For a key of `FAMILIES`."""
    module, _, name = FAMILIES[architecture].rpartition(".")
    kind: object = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    assert isinstance(kind, type)
    assert issubclass(kind, Family)
    return kind
