import pytest

from benchmarks.gpu import MODELS, Llama, Sizes, report

pytestmark = pytest.mark.no_gpu


def test_the_shapes_have_the_published_numbers_of_weights():
    def weights(model):
        tables = (1 if model.tied else 2) * model.vocabulary * model.width
        return model.layer_weights + tables + (2 * model.layers + 1) * model.width

    assert [weights(model) for model in MODELS.values()] == [1_235_814_400, 8_030_261_248]


@pytest.mark.slow
def test_a_toy_model_gets_a_line_for_each_goal(gpu):
    gpu.total = gpu.free = 400 << 20
    toy = Llama(1, 32, 32, True, 0.5, heads=2, kv_heads=1, vocabulary=256)
    sizes = Sizes(
        1024, 16, 2, 3, streams=2, long_prompt=5, long_prompts=1, step_tokens=4, repeats=0
    )
    lines = list(report(gpu, sizes, {"toy": toy}))
    assert lines[0].startswith("a fake GPU: copies")
    cases = [line.split(" | ")[1] for line in lines if line.startswith("| toy")]
    assert cases == ["one stream", "long prompts", "2 streams"]
