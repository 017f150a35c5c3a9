"""The CUDA backend beside what the GPU allows, and beside Transformers. It needs no network.

    PYTHONPATH=src python -m benchmarks.gpu [1B] [8B]

Weights are random and in bfloat16. Each time is the best of two runs, after one that warms up.
"""

import argparse
import functools
import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tokenmill import LLM, SamplingParams, TokensPrompt
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.errors import ConfigError


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    inner: int
    tied: bool
    bandwidth_goal: float
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256

    @property
    def layer_weights(self) -> int:
        keys = self.kv_heads * self.width // self.heads
        return self.layers * self.width * (2 * self.width + 2 * keys + 3 * self.inner)

    @property
    def bytes_per_token(self) -> int:
        """The layers and the head. Of the embedding, a step reads one row."""
        return 2 * (self.layer_weights + self.vocabulary * self.width)

    def operations(self, prompt: int) -> int:
        """In the layers' products, and in the causal half of attention."""
        return 2 * prompt * (self.layer_weights + self.layers * prompt * self.width)

    def write_config(self, folder: Path) -> None:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": self.tied,
        }
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


MODELS = {"1B": Llama(16, 2048, 8192, True, 0.55), "8B": Llama(32, 4096, 14336, False, 0.75)}
MATRIX_GOAL, TRANSFORMERS_GOAL = 0.6, 3


@dataclass(frozen=True)
class Sizes:
    copy_bytes: int = 1 << 30
    matrix_side: int = 8192
    prompt: int = 128
    reply: int = 128
    streams: int = 256
    long_prompt: int = 4096
    long_prompts: int = 8
    step_tokens: int | None = None
    repeats: int = 2


class Speeds(NamedTuple):
    """Tokens per second."""

    one_stream: float
    long_prompts: float
    many_streams: float


def seconds(gpu: Gpu, sizes: Sizes, work: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + sizes.repeats):
        gpu.mark()()
        start = time.perf_counter()
        work()
        gpu.mark()()
        times.append(time.perf_counter() - start)
    return min(times[1:] or times)


def hardware_limits(gpu: Gpu, sizes: Sizes) -> tuple[float, float]:
    """Bytes read and written per second by a copy, and operations per second of a product."""
    source, target = torch.ones(2, sizes.copy_bytes, dtype=torch.uint8, device=gpu.place)
    side = sizes.matrix_side
    a, b, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=gpu.place)
    copies = seconds(gpu, sizes, lambda: [target.copy_(source) for _ in range(20)])
    products = seconds(gpu, sizes, lambda: [torch.mm(a, b.T, out=out) for _ in range(20)])
    return 20 * 2 * sizes.copy_bytes / copies, 20 * 2 * side**3 / products


def random_prompts(model: Llama, count: int, length: int) -> list[list[int]]:
    ids: list[list[int]] = (
        np.random.default_rng(0).integers(model.vocabulary, size=(count, length)).tolist()
    )
    return ids


def our_speeds(gpu: Gpu, sizes: Sizes, model: Llama, folder: str, deterministic: bool) -> Speeds:
    with LLM(
        folder,
        load_format="dummy",
        device="cuda",
        dtype="bfloat16",
        deterministic=deterministic,
        enable_prefix_caching=False,
        max_num_seqs=sizes.streams,
        max_num_batched_tokens=sizes.step_tokens,
    ) as llm:

        def generating(count: int, length: int, reply: int) -> float:
            prompts = [
                TokensPrompt(prompt_token_ids=p) for p in random_prompts(model, count, length)
            ]
            params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
            return seconds(gpu, sizes, lambda: llm.generate(prompts, params, use_tqdm=False))

        decoding = generating(1, sizes.prompt, 1 + sizes.reply) - generating(1, sizes.prompt, 1)
        reading = generating(sizes.long_prompts, sizes.long_prompt, 1)
        together = generating(sizes.streams, sizes.prompt, sizes.reply)
    return Speeds(
        sizes.reply / decoding,
        sizes.long_prompts * sizes.long_prompt / reading,
        sizes.streams * sizes.reply / together,
    )


def transformers_speed(gpu: Gpu, sizes: Sizes, model: Llama, folder: str) -> float:
    from transformers import AutoConfig, AutoModelForCausalLM

    make: Callable[..., torch.nn.Module] = AutoModelForCausalLM.from_config
    with gpu.place:
        network = make(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    ids = torch.tensor(random_prompts(model, sizes.streams, sizes.prompt), device=gpu.place)
    assert callable(network.generate)
    generate = functools.partial(
        network.generate,
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=sizes.reply,
        eos_token_id=None,
    )
    return sizes.streams * sizes.reply / seconds(gpu, sizes, generate)


def release(gpu: Gpu) -> None:
    gc.collect()
    gpu.memory()


def report(gpu: Gpu, sizes: Sizes, models: dict[str, Llama]) -> Iterator[str]:
    """Lines of Markdown, each as soon as it is known."""
    bandwidth, rate = hardware_limits(gpu, sizes)
    yield f"{gpu.name}: copies {bandwidth / 1e9:,.0f} GB/s, multiplies {rate / 1e12:,.0f} TFLOP/s\n"
    yield "| Model | Case | Tokens/s | Is | Goal | Met | Tokens/s with `deterministic` |"
    yield "|---|---|---|---|---|---|---|"
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as folder:
            model.write_config(Path(folder))
            release(gpu)
            fast = our_speeds(gpu, sizes, model, folder, deterministic=False)
            release(gpu)
            exact = our_speeds(gpu, sizes, model, folder, deterministic=True)
            release(gpu)
            theirs = transformers_speed(gpu, sizes, model, folder)
        per_token = model.operations(sizes.long_prompt) / sizes.long_prompt
        cases = [
            ("one stream", model.bytes_per_token / bandwidth, "the copy", model.bandwidth_goal),
            ("long prompts", per_token / rate, "the matrix rate", MATRIX_GOAL),
            (f"{sizes.streams} streams", 1 / theirs, "Transformers", TRANSFORMERS_GOAL),
        ]
        for (case, unit, basis, goal), speed, slower in zip(cases, fast, exact, strict=True):
            yield (
                f"| {name} | {case} | {speed:,.0f} | {speed * unit:.0%} of {basis} | {goal:.0%} "
                f"| {'yes' if speed * unit >= goal else 'no'} "
                f"| {slower:,.0f} ({slower / speed - 1:+.0%}) |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="|".join(MODELS))
    names = parser.parse_args().models
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    try:
        gpu = CUDA.open(0)
    except ConfigError as error:
        parser.exit(1, f"{error}\n")
    for line in report(gpu, Sizes(), {name: MODELS[name] for name in names}):
        print(line, flush=True)


if __name__ == "__main__":
    main()
