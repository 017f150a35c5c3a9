"""Each encoder against Transformers: its tokens' states, and both kinds of classifier."""

import json

import numpy as np
import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from tests.support.families import CONFIGS, ENCODER_CONFIGS, open_llm, random_network, save
from tests.support.small_models import write_json
from tokenmill import LLM, PoolingParams
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import describe_model

# The longest crosses two of attention's tiles, and MPNet's last bucket.
PROMPTS = [np.random.default_rng(n).integers(4, 300, size=n).tolist() for n in (37, 1, 300)]
LOGITS = PoolingParams(use_activation=False)
TOLERANCES = {"cpu": 2e-3, "torch": 1e-5}
TOKENS = {"task": "token_embed"}


def encode(model, prompts=PROMPTS, **options):
    with open_llm(str(model), **options) as llm:
        return [output.outputs.data for output in llm.encode(prompts, LOGITS, use_tqdm=False)]


def reference(network, prompts=PROMPTS):
    """The network's first output: its logits, or else its hidden states."""
    with torch.inference_mode():
        return [network(torch.tensor([ids]))[0][0].numpy() for ids in prompts]


def assert_close(ours, theirs, tolerance):
    assert [each.shape for each in ours] == [each.shape for each in theirs]
    assert max(abs(a - b).mean() for a, b in zip(ours, theirs, strict=True)) <= tolerance


@pytest.mark.parametrize("backend", TOLERANCES)
@pytest.mark.parametrize("case", ENCODER_CONFIGS)
def test_every_tokens_vector_matches_transformers(tmp_path, case, backend):
    network = random_network(ENCODER_CONFIGS[case], AutoModel)
    save(network, tmp_path, ENCODER_CONFIGS[case])
    ours = encode(tmp_path, backend=backend, pooler_config=TOKENS)
    assert_close(ours, reference(network), TOLERANCES[backend])


@pytest.mark.parametrize(
    "kind", [AutoModelForSequenceClassification, AutoModelForTokenClassification]
)
@pytest.mark.parametrize("case", [*ENCODER_CONFIGS, "qwen3", "gpt2"])
def test_a_classifiers_logits_match_transformers_in_any_batch(tmp_path, case, kind):
    network = random_network((CONFIGS | ENCODER_CONFIGS)[case] | {"num_labels": 5}, kind)
    together = encode(save(network, tmp_path), max_model_len=300)
    assert_close(together, reference(network), TOLERANCES["cpu"])
    alone = encode(tmp_path, max_model_len=300, max_num_seqs=1, num_threads=2)
    assert all(map(np.array_equal, alone, together))


NOMIC = {"architectures": ["NomicBertModel"], "model_type": "nomic_bert", "vocab_size": 320}
NOMIC |= {"n_embd": 128, "n_head": 4, "n_layer": 2, "n_inner": 192, "n_positions": 8192}
NOMIC |= {"activation_function": "swiglu", "layer_norm_epsilon": 0.01, "rotary_emb_base": 50}
NOMIC |= {"max_trained_positions": 400, "prenorm": False, "rotary_scaling_factor": 2}
NOMIC["auto_map"] = {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"}


def test_nomic_in_the_keys_of_its_own_code(tmp_path):
    config = ENCODER_CONFIGS["nomic"] | {"layer_norm_eps": 0.01, "rope_theta": 50.0}
    network = random_network(config, AutoModel)
    save(network, tmp_path, NOMIC)
    assert_close(encode(tmp_path, pooler_config=TOKENS), reference(network), TOLERANCES["cpu"])

    def described(**changes):
        write_json(tmp_path / "config.json", NOMIC | changes)
        return describe_model(open_checkpoint(str(tmp_path)))

    dynamic = {"rope_type": "dynamic", "factor": 2.0}
    assert described().context_length == described(rope_parameters=dynamic).context_length == 400
    with pytest.raises(CheckpointError, match="'moe_every_n_layers' in the config is 2"):
        described(moe_every_n_layers=2)
    with pytest.raises(CheckpointError, match="code of its own"):
        described(auto_map={"AutoModel": "other.NomicBertModel"})


TEXTS = [
    "Ada Lovelace met Charles Babbage in London, and loved his Analytical Engine.",
    "  A dull, lifeless film. Größe, naïveté, 東京 and 🦩\r\n",
    "",
    " ".join(f"In {1800 + n} the mill by the Spree ground {n * n} sacks." for n in range(22)),
]


MODERNBERT = "answerdotai/ModernBERT-base"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            AutoModelForSequenceClassification,
        ),
        ("dslim/bert-base-NER", AutoModelForTokenClassification),
        ("sentence-transformers/all-mpnet-base-v2", AutoModel),
        (MODERNBERT, AutoModel),
    ],
)
def test_trained_checkpoints_match_transformers(model, kind):
    ids = AutoTokenizer.from_pretrained(model)(TEXTS).input_ids
    theirs = np.vstack(reference(kind.from_pretrained(model, dtype=torch.float32), ids))

    def errors(**options):
        pooler = TOKENS if kind is AutoModel else None
        with LLM(model, num_threads=1, pooler_config=pooler, **options) as llm:
            outputs = llm.encode(TEXTS, LOGITS, use_tqdm=False)
        assert [output.prompt_token_ids for output in outputs] == ids
        ours = np.vstack([output.outputs.data for output in outputs])
        if kind is not AutoModel:
            assert np.array_equal(ours.argmax(1), theirs.argmax(1))
        each = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        print(json.dumps({**options, "mean": float(each.mean()), "most": float(each.max())}))
        assert each.mean() < TOLERANCES[options["backend"]]
        return each

    assert errors(backend="torch").max() < 0.001
    native = errors(backend="cpu")
    assert np.quantile(native, 0.99) < 0.005
    if model == MODERNBERT:  # A few of its tokens amplify the rounding of 16-bit matmuls.
        native = errors(backend="cpu", dtype="float32", kv_cache_dtype="int16")
    assert native.max() < 0.02
