"""What Gemma 4 keeps in memory, and its variants beyond those that every test runs."""

import pytest

from tests.support.families import (
    CONFIGS,
    DECODER,
    GEMMA4,
    network_logprobs,
    our_logprobs,
    random_network,
    save,
)
from tokenmill.checkpoints import open_checkpoint, views
from tokenmill.checkpoints.safetensors import Entry
from tokenmill.config.sections import Shard
from tokenmill.models.registry import describe_model


def test_shared_layers_take_no_cache_of_their_own(family):
    places = describe_model(open_checkpoint(family("gemma4")[1]))._layout.places
    assert places[3:] == places[1:3]
    assert len({place for (place,) in places}) == 3


def test_a_stage_reads_only_its_layers_embeddings_and_those_in_parts(family, monkeypatch):
    network, model = family("gemma4")
    table = network.model.language_model.embed_tokens_per_layer.weight.detach().numpy()
    tensors = describe_model(open_checkpoint(model)).tensors(Shard(stage=3, num_stages=5))
    (own,) = (tensor for tensor in tensors if "embed_tokens_per_layer" in tensor.name)
    sizes, read = [], Entry.read
    monkeypatch.setattr(views, "_LARGEST_READ", table.nbytes // 3)
    monkeypatch.setattr(Entry, "read", lambda entry: sizes.append(entry.nbytes) or read(entry))
    assert (own.read() == table[:, 96:128]).all()
    assert sizes == [table.nbytes // 4] * 4


UNIFIED = {"model_type": "gemma4_unified_text", **DECODER, **GEMMA4, "attention_k_eq_v": True}
UNIFIED |= {"num_global_key_value_heads": 1, "attention_bias": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        UNIFIED,
        {"model_type": "gemma4_unified", "text_config": UNIFIED},
        CONFIGS["gemma4"]["text_config"],
    ],
    ids=["unified text", "unified", "text with per-layer embeddings"],
)
def test_the_other_classes_match_transformers(tmp_path, config):
    network = random_network(config)
    ours = our_logprobs(save(network, tmp_path), backend="torch")
    assert abs(ours - network_logprobs(network)).mean() <= 1e-4
