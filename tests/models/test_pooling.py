"""Generated encoders and pooled decoders, against Transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from tests.support.families import CONFIGS, ENCODER_CONFIGS, PROMPT, open_llm, random_network, save
from tests.support.small_models import write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.sections import CacheRules
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.registry import describe_model

PROMPTS = [PROMPT[:37], PROMPT[40:41], PROMPT]
TEXTS = [
    "Hello, WORLD!",
    "def f(x): return x**2  # a longer text, which the limit of 40 keeps"[:30],
]
POOLS = {"cls": lambda x: x[0], "lasttoken": lambda x: x[-1]}
POOLS |= {"mean": lambda x: x.mean(0), "max": lambda x: x.amax(0)}


def embed(model, prompts=PROMPTS, **options):
    with open_llm(str(model), **options) as llm:
        return np.array([output.outputs.embedding for output in llm.embed(prompts, use_tqdm=False)])


def hidden_states(network):
    with torch.inference_mode():
        return [network(torch.tensor([ids])).last_hidden_state[0] for ids in PROMPTS]


def write_modules(folder, **modules):
    """Keys are class names, and values their configs."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / kind).mkdir()
            write_json(folder / kind / "config.json", config)
    write_json(folder / "modules.json", listed)


def describe(folder, runner="auto"):
    return describe_model(open_checkpoint(str(folder)), runner)


@pytest.fixture
def bert(tmp_path):
    save(random_network(ENCODER_CONFIGS["bert"], AutoModel), tmp_path)
    return tmp_path


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("case", "mode"),
    [
        *zip(["bert", "bert", "roberta", "xlm-roberta"], POOLS, strict=True),
        *[("qwen3", "lasttoken"), ("gemma3", "mean"), ("gpt2", "max")],
    ],
)
def test_embeddings_match_transformers(tmp_path, case, mode, backend):
    config = (CONFIGS | ENCODER_CONFIGS)[case]
    network = random_network(config, AutoModel)
    save(network, tmp_path, config)
    write_modules(tmp_path, Pooling={"pooling_mode": mode})
    expected = np.stack([POOLS[mode](states) for states in hidden_states(network)])
    assert abs(embed(tmp_path, backend=backend) - expected).mean() <= (
        2e-3 if backend == "cpu" else 1e-5
    )


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_an_embedding_does_not_depend_on_its_batch(bert, quantization):
    together = embed(bert, quantization=quantization)
    assert np.array_equal(embed(bert, PROMPTS[-1:], quantization=quantization), together[-1:])


def test_a_decoder_embeds_on_request_and_needs_no_head(family, tmp_path):
    network, model = family("mistral")
    save(network.model, tmp_path)
    last = torch.stack([states[-1] for states in hidden_states(network.model)])
    ours = embed(model, runner="pooling", max_num_batched_tokens=16)
    np.testing.assert_allclose(ours, last / last.norm(dim=1, keepdim=True), atol=1e-3)
    assert np.array_equal(embed(tmp_path), ours)
    assert describe(tmp_path).cache_rules == CacheRules(windows=(20,))
    assert "layers.0.mlp.up_proj" in describe(tmp_path).linear_modules


def test_a_masked_lm_with_the_oldest_names_gives_its_mean(tmp_path):
    network = random_network(ENCODER_CONFIGS["bert"], AutoModelForMaskedLM)
    save(network, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors").items()
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in tensors
    }
    save_file(old, tmp_path / "model.safetensors")
    expected = np.stack([states.mean(0) for states in hidden_states(network.bert)])
    assert abs(embed(tmp_path) - expected).mean() <= 2e-3
    assert describe(tmp_path).cache_rules == CacheRules(whole_prompts=True)
    with pytest.raises(ConfigError, match="is an encoder"):
        describe(tmp_path, "generate")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", ["bert", "xlm-roberta", "qwen3"])
def test_scores_match_transformers(tmp_path, case, backend):
    config = (CONFIGS | ENCODER_CONFIGS)[case] | {"num_labels": 1}
    network = random_network(config, AutoModelForSequenceClassification)
    with open_llm(save(network, tmp_path), backend=backend) as llm:
        outputs = llm.score("a query", TEXTS, use_tqdm=False)
    tokenizer = open_checkpoint(str(tmp_path)).text.tokenizer
    for text, output in zip(TEXTS, outputs, strict=True):
        pair = tokenizer.encode("a query", text)
        types = {} if case == "qwen3" else {"token_type_ids": torch.tensor([pair.type_ids])}
        logit = network(torch.tensor([pair.ids]), **types).logits
        assert output.outputs.score == pytest.approx(logit.sigmoid().item(), abs=2e-3)


@pytest.mark.slow
def test_what_sentence_transformers_saves_embeds_as_it_does(bert, tmp_path_factory):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    write_json(
        bert / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<unk>"},
    )
    layers = [modules.Transformer(str(bert), max_seq_length=40, do_lower_case=True)]
    layers += [modules.Pooling(128, "cls"), modules.Dense(128, 48), modules.Dropout()]
    layers += [modules.Dense(48, 24, False, torch.nn.Identity()), modules.Normalize()]
    theirs = SentenceTransformer(modules=layers, prompts={"q": "Q: "}, default_prompt_name="q")
    folder = tmp_path_factory.mktemp("saved")
    theirs.save(str(folder), create_model_card=False)
    assert describe(folder).context_length == 40
    np.testing.assert_allclose(embed(folder, TEXTS), theirs.encode(TEXTS), atol=2e-3)


def test_the_old_spellings(bert):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    dense = {"out_features": 8, "activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(bert, Pooling=flags, Dense=dense, Normalize=None)
    weight, bias = np.linspace(-0.1, 0.1, 1024, dtype="f").reshape(8, 128), np.ones(8, "f")
    save_file({"linear.weight": weight, "linear.bias": bias}, bert / "Dense/model.safetensors")
    write_json(bert / "sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": True})
    spec = describe(bert)
    assert (spec.context_length, spec.pooling.width, spec.pooling.lower_case) == (128, 8, True)
    first = np.stack([states[0] for states in hidden_states(AutoModel.from_pretrained(bert))])
    expected = np.tanh(first @ weight.T + bias)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(bert), expected, atol=2e-3)


def test_an_embedder_that_needs_its_own_code_is_refused(family, tmp_path):
    """Such code usually makes a decoder bidirectional, and the config does not say so."""
    config = CONFIGS["qwen2"] | {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}}
    save(family("qwen2")[0], tmp_path, config)
    assert describe(tmp_path).task == "generate"
    write_modules(tmp_path, Pooling={"pooling_mode": "mean"})
    with pytest.raises(CheckpointError, match=r"modeling_qwen\.Qwen2Model.*remove 'auto_map'"):
        describe(tmp_path)


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("config.json", {"sbert_ce_default_activation_function": IDENTITY}),
        ("config.json", {"sentence_transformers": {"activation_fn": IDENTITY}}),
        ("config_sentence_transformers.json", {"activation_fn": IDENTITY}),
    ],
)
def test_a_cross_encoder_may_ask_for_raw_logits(tmp_path, file, keys):
    config = ENCODER_CONFIGS["bert"] | {"num_labels": 1}
    save(random_network(config, AutoModelForSequenceClassification), tmp_path)
    assert describe(tmp_path).pooling.sigmoid
    path = tmp_path / file
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | keys)
    assert not describe(tmp_path).pooling.sigmoid


MEAN = {"pooling_mode": "mean"}


@pytest.mark.parametrize(
    ("modules", "complaint"),
    [
        ({"Pooling": MEAN, "LayerNorm": None}, "module 'LayerNorm'"),
        ({"Pooling": MEAN, "Normalize": None, "Dense": None}, "module 'Dense'"),
        ({"Normalize": None}, "no Pooling module"),
        ({"Pooling": None}, "lacks Pooling/config.json"),
        ({"Pooling": {"pooling_mode_weightedmean_tokens": True}}, "'weightedmean_tokens'"),
        ({"Pooling": {"pooling_mode": ["cls", "mean"]}}, r"\['cls', 'mean'\]"),
        ({"Pooling": MEAN, "Dense": {"out_features": 8}}, "lacks Dense/model.safetensors"),
        ({"Pooling": MEAN, "Dense": {"use_residual": True}}, "'use_residual' in Dense/config"),
    ],
)
def test_what_cannot_be_followed_is_named(bert, modules, complaint):
    write_modules(bert, **modules)
    with pytest.raises(CheckpointError, match=complaint):
        describe(bert)
