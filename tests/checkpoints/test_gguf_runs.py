"""GGUF files through the whole engine, against floats that the gguf package decoded."""

import gguf
import numpy as np
import pytest

from tests.support.models import llama_tensors
from tests.support.rounding import rounding_activations
from tests.support.small_models import CONFIG, gguf_tensors, write_gguf
from tokenmill import LLM, SamplingParams

Type = gguf.GGMLQuantizationType
WIDE = CONFIG | {"hidden_size": 256, "intermediate_size": 512}
PROMPT = np.random.default_rng(0).integers(300, size=200).tolist()

# Where a block's float16 factors are, and values that give it small weights around zero.
FACTORS = {
    "Q4_K": (0, [3e-4, 2.3e-3]),
    "Q5_K": (0, [1.5e-4, 2.3e-3]),
    "Q6_K": (208, [4e-5]),
    "Q3_K": (108, [1e-3]),
}


def quantize(matrix, name, rng):
    """The gguf package cannot write the K types, so those get random codes."""
    if name not in FACTORS:
        return gguf.quantize(matrix, Type[name])
    start, factors = FACTORS[name]
    shape = matrix.size // 256, gguf.GGML_QUANT_SIZES[Type[name]][1]
    blocks = rng.integers(256, size=shape, dtype=np.uint8)
    blocks[:, start : start + 2 * len(factors)] = np.float16(factors).view(np.uint8)
    return blocks.reshape(len(matrix), -1)


def write_pair(folder, names):
    """A file whose matrices take these types in turn, and its twin in float32."""
    packed, rng = gguf_tensors(llama_tensors(WIDE), WIDE), np.random.default_rng(0)
    floats = dict(packed)
    for index, key in enumerate(key for key in floats if floats[key].ndim == 2):
        name = names[index % len(names)]
        packed[key] = quantize(floats[key], name, rng), Type[name]
        floats[key] = gguf.dequantize(*packed[key])
    files = {"packed": packed, "floats": floats}
    return [write_gguf(folder / f"{key}.gguf", files[key], config=WIDE) for key in files]


def logprobs(model, **options):
    with LLM(model, **{"num_threads": 1} | options) as llm:
        (output,) = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0))
    rows = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([row[token].logprob for token, row in rows])


@pytest.mark.parametrize(
    "types", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q4_K Q6_K Q5_1 Q3_K F16"]
)
def test_a_file_scores_as_its_floats_do_and_keeps_its_bits(tmp_path, types):
    packed, floats = write_pair(tmp_path, types.split())
    ours, expected = logprobs(packed), logprobs(floats, backend="torch")
    with rounding_activations(32):  # which is all that the integer kernels may lose
        rounding = abs(logprobs(floats, backend="torch") - expected).mean()
    assert abs(ours - expected).mean() < 1.5 * rounding
    assert 1.5 * rounding < 0.1 * expected.std()
    assert (logprobs(packed, max_num_batched_tokens=7, num_threads=3) == ours).all()


def test_a_file_keeps_its_bits_in_the_weight_cache(tmp_path, caplog):
    caplog.set_level("INFO", "tokenmill")
    packed, _ = write_pair(tmp_path, ["Q4_K", "Q6_K", "Q5_1", "Q3_K", "F16"])
    plain = logprobs(packed)
    for line in ("Kept the packed weights", "the packed weights from"):
        assert (logprobs(packed, weight_cache=tmp_path) == plain).all()
        assert line in caplog.text


def test_quantization_says_when_the_file_overrules_it(tmp_path, caplog):
    caplog.set_level("WARNING", "tokenmill")
    packed, floats = write_pair(tmp_path, ["Q8_0"])
    plain = logprobs(packed)
    logprobs(floats, quantization="int4")
    assert not caplog.messages
    assert (logprobs(packed, quantization="int4") == plain).all()
    (notice,) = caplog.messages
    assert "quantization='int4' has no effect" in notice
