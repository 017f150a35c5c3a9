"""What a wrong config or tensor is told, tied heads, and families from other packages."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from tests.support.families import (
    CONFIGS,
    DECODER,
    ENCODER_CONFIGS,
    network_logprobs,
    our_logprobs,
    random_network,
    save,
)
from tests.support.models import llama_tensors, write_llama
from tests.support.small_models import CONFIG, write_folder, write_gguf, write_json
from tokenmill import LLM
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.sections import Shard
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models import registry
from tokenmill.models.families import FAMILIES, load_family
from tokenmill.models.registry import describe_model, open_supported


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported.*Llama"),
        ({"architectures": ["BertForQuestionAnswering"]}, "is not supported"),
        ({"num_hidden_layers": 3}, r"'model.layers.2.input_layernorm.weight' is missing"),
        ({"intermediate_size": 128}, r"gate_proj.weight' has shape \(32, 32\).*\(128, 32\)"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, changes, complaint):
    write_folder(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=complaint):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("llama", "hidden_size", "64"),
        ("llama", "hidden_size", 64.5),
        ("llama", "hidden_act", "xielu"),
        ("llama", "num_key_value_heads", 3),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "is_causal", False),
        ("llama", "per_layer_config", {"0": {"sliding_window": 4}}),
        ("mistral", "layer_types", ["full_attention", "linear_attention"]),
        ("mistral", "sliding_window", 0),
        ("mixtral", "num_experts_per_tok", 9),
        ("qwen3-moe", "mlp_only_layers", "all"),
        ("glm4-moe", "n_group", 2),
        ("glm4-moe", "n_group", 9),
        ("glm4-moe", "topk_group", 4),
        ("glm4-moe", "num_experts_per_tok", 7),
        ("glm4-moe", "scoring_func", "softmax"),
        ("minimax-m2", "use_routing_bias", False),
        ("gpt-oss", "swiglu_limit", 0),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("gemma4-moe", "use_bidirectional_attention", "all"),
        ("gemma4-moe", "num_kv_shared_layers", 1),
        ("gemma4-moe", "num_global_key_value_heads", 3),
        ("gemma4-moe", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("gemma4-moe", "per_layer_config", {"7": {"head_dim": 16}}),
        ("gemma4-moe", "rope_parameters", {"rope_theta": 10.0}),
        ("gemma4-moe", "top_k_experts", 5),
        ("phi3", "partial_rotary_factor", 0.1),
        ("smollm3", "no_rope_layers", [1]),
        ("gpt2", "add_cross_attention", True),
        ("bert", "position_embedding_type", "relative_key"),
        ("roberta", "is_decoder", True),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(tmp_path, case, key, value):
    write_json(tmp_path / "config.json", (CONFIGS | ENCODER_CONFIGS)[case] | {key: value})
    with pytest.raises(CheckpointError, match=re.escape(f"{key!r} in the config is {value!r}")):
        LLM(tmp_path, load_format="dummy")


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "complaint"),
    [
        ({"rope_type": "spiral"}, "'rope_type' in the config is 'spiral'"),
        ({"type": "dynamic", "factor": 2.0}, "'type' in the config is 'dynamic'"),
        ({"type": "linear"}, "'factor' in the config is missing"),
        ({"full_attention": {"rope_theta": 5.0}}, "'full_attention'"),
    ],
)
def test_an_unknown_rotary_scaling_is_an_error(tmp_path, section, rope, complaint):
    write_folder(tmp_path, **{section: rope})
    with pytest.raises(CheckpointError, match=complaint):
        LLM(tmp_path)


def test_a_bias_without_a_place_is_refused_unless_it_is_zero(tmp_path):
    def write(value):
        bias = {"model.layers.0.mlp.up_proj.bias": np.full(32, value, np.float16)}
        return write_llama(tmp_path / str(value), llama_tensors(CONFIG) | bias, **CONFIG)

    plain = write_llama(tmp_path / "plain", llama_tensors(CONFIG), **CONFIG)
    assert (our_logprobs(write(0)) == our_logprobs(plain)).all()
    with pytest.raises(CheckpointError, match=r"no place for .*up_proj\.bias"):
        LLM(write(1))


def test_dual_chunk_attention_limits_the_context_to_one_chunk(tmp_path):
    chunks = {"chunk_size": 512, "local_size": 16, "original_max_position_embeddings": 512}
    write_json(tmp_path / "config.json", CONFIGS["qwen3"] | {"dual_chunk_attention_config": chunks})
    assert describe_model(open_checkpoint(str(tmp_path), None, "dummy")).context_length == 512


def test_a_whole_number_may_have_a_point(tmp_path):
    write_folder(tmp_path, max_position_embeddings=96.0)
    assert repr(describe_model(open_checkpoint(str(tmp_path))).context_length) == "96"


def test_a_model_too_large_for_memory_is_told_what_quantization_needs(tmp_path):
    huge = {"hidden_size": 2**20, "intermediate_size": 2**20, "num_attention_heads": 2**13}
    write_json(tmp_path / "config.json", CONFIGS["llama"] | huge)
    with pytest.raises(ConfigError, match=r"need about 20,4\d\d.*'int8' would need 10,.*'int4'"):
        LLM(tmp_path, load_format="dummy")


def write_heads(folder, tied, **tables):
    tensors = llama_tensors(CONFIG)
    stored = {
        "embed": tensors.pop("model.embed_tokens.weight"),
        "head": tensors.pop("lm_head.weight"),
    }
    stored["almost"] = np.concatenate([stored["embed"][:-1], stored["head"][-1:] * 8])
    names = {"embed_tokens": "model.embed_tokens.weight", "lm_head": "lm_head.weight"}
    tensors |= {names[name]: stored[which].copy() for name, which in tables.items()}
    return write_llama(folder, tensors, **CONFIG | {"tie_word_embeddings": tied})


@pytest.mark.parametrize(
    ("tables", "count"),
    [
        ({"embed_tokens": "embed"}, 1),
        ({"lm_head": "embed"}, 1),
        ({"embed_tokens": "embed", "lm_head": "embed"}, 1),
        ({"embed_tokens": "embed", "lm_head": "almost"}, 2),
    ],
    ids=str,
)
def test_tied_embeddings_load_as_in_transformers(tmp_path, tables, count):
    model = write_heads(tmp_path, True, **tables)
    expected = network_logprobs(AutoModelForCausalLM.from_pretrained(model, dtype="float32"))
    assert abs(our_logprobs(model) - expected).mean() <= 0.01
    tensors = describe_model(open_checkpoint(model)).tensors(Shard())
    assert sum(tensor.shape == (320, 32) for tensor in tensors) == count


def test_an_untied_model_without_its_head_is_told_so(tmp_path):
    with pytest.raises(CheckpointError, match=r"'lm_head\.weight' is missing"):
        LLM(write_heads(tmp_path, False, embed_tokens="embed"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package with one module and one entry point."""

    def install(source, target, name="SeedOssForCausalLM"):
        info = tmp_path / "site/my_family-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: my-family\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tokenmill.models]\n{name} = {target}\n")
        (tmp_path / "site/my_family.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    yield install
    sys.modules.pop("my_family", None)


def test_the_family_in_the_manual_runs(tmp_path, install):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    install(re.search(r"```python\n(# my_family.*?)```", manual, re.DOTALL)[1], "my_family:SeedOss")
    network = random_network({"model_type": "seed_oss", **DECODER})
    assert abs(our_logprobs(save(network, tmp_path)) - network_logprobs(network)).mean() <= 0.01


@pytest.mark.parametrize(("name", "wins"), [("Lfm2ForCausalLM", True), ("LlamaForCausalLM", False)])
def test_a_plug_in_wins_over_a_family_that_came_later(install, name, wins):
    install("from tokenmill.models import Llama\nclass Mine(Llama): pass", "my_family:Mine", name)
    assert (registry._find_family("model", name).__name__ == "Mine") == wins


def test_the_gguf_family_in_the_manual_runs(tmp_path, install):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    source = re.search(r"```python\n(# my_gguf_family.*?)```", manual, re.DOTALL)[1]
    install(source, "my_family:Mill", "MillForCausalLM")
    ours = write_gguf(tmp_path / "mill.gguf", architecture="mill")
    assert open_supported(ours).config["architectures"] == ["MillForCausalLM"]
    assert (our_logprobs(ours) == our_logprobs(write_gguf(tmp_path / "llama.gguf"))).all()
    with pytest.raises(CheckpointError, match=r"'mamba' is not one of llama, qwen2, .*, mill\b"):
        open_supported(write_gguf(tmp_path / "mamba.gguf", architecture="mamba"))


def test_a_subclass_does_not_claim_its_parents_gguf_files(tmp_path, monkeypatch):
    for table in ("FAMILIES", "FIRST_FAMILIES"):
        monkeypatch.setattr(registry, table, ["MistralForCausalLM"])
    with pytest.raises(CheckpointError, match="architecture 'llama' is not one of"):
        open_supported(write_gguf(tmp_path / "m.gguf"))


def test_a_broken_plug_in_is_imported_only_for_an_unknown_gguf_file(tmp_path, install, caplog):
    install("import not_installed", "my_family:SeedOss")
    open_supported(write_gguf(tmp_path / "llama.gguf"))
    assert not caplog.messages
    with pytest.raises(CheckpointError, match="architecture 'mamba' is not one of"):
        open_supported(write_gguf(tmp_path / "mamba.gguf", architecture="mamba"))
    assert "my_family:SeedOss in tokenmill.models cannot be loaded" in caplog.text


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import not_installed", "cannot be loaded.*not_installed"),
        ("SeedOss = 1", "not a subclass"),
    ],
)
def test_a_broken_entry_point_is_named(tmp_path, install, source, complaint):
    install(source, "my_family:SeedOss")
    write_folder(tmp_path, architectures=["SeedOssForCausalLM"])
    with pytest.raises(CheckpointError, match=f"my_family:SeedOss.*{complaint}"):
        LLM(tmp_path)


def test_the_table_of_models_names_every_family_and_gguf_architecture():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    files = [kind.gguf for kind in map(load_family, FAMILIES) if kind.gguf]
    names = [*FAMILIES, *(name for file in files for name in (file.name, *file.aliases))]
    assert [name for name in names if f"`{name}`" not in manual] == []
