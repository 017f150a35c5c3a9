"""A Transformers definition over the Triton attention kernel."""

import pytest

pytest.importorskip("gguf")
pytest.importorskip("transformers")

from benchmarks.transformers_families import largest_error, tiny_network
from tests.support.cuda import exhaustive
from tests.support.families import open_llm, save


@pytest.mark.parametrize(
    ("model_type", "warms_up"),
    [("vaultgemma", False), pytest.param("minicpm3", True, marks=exhaustive)],
)
def test_it_matches_without_graphs(tmp_path, gpu, request, model_type, warms_up):
    if not warms_up:
        request.getfixturevalue("no_warm_up")
    network = tiny_network(
        model_type, {"num_hidden_layers": 2, "num_key_value_heads": 4 if warms_up else 1}
    )
    options = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 32}
    with open_llm(save(network, tmp_path), model_impl="transformers", **options) as llm:
        assert "triton" in llm.config.arithmetic
        assert largest_error(llm, network) < 1e-4
    assert gpu is None or gpu.pool.captures == 0
