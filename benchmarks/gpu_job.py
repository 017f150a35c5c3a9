"""One engine of `benchmarks.gpu`, in a process of its own. It prints its figures as JSON."""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill import LLM, SamplingParams, TokensPrompt
from tokenmill.config.choices import Quantization


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    tied: bool
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    context: int = 131072

    @property
    def layer_weights(self) -> int:
        keys = self.kv_heads * self.width // self.heads
        return self.layers * self.width * (2 * self.width + 2 * keys + 3 * self.inner)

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
            "max_position_embeddings": self.context,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": self.tied,
        }
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


class Load(NamedTuple):
    """Requests that arrive together."""

    requests: int
    prompt: int
    reply: int
    runs: int = 2
    """The fastest counts."""
    counts_prompts: bool = False

    @property
    def is_one_stream(self) -> bool:
        return self.requests == 1 and not self.counts_prompts


@dataclass(frozen=True)
class Job:
    model: Llama
    quantization: Quantization | None = None
    deterministic: bool = False
    loads: Sequence[Load] = ()
    kv_cache_bytes: int | None = None
    step_tokens: int | None = None

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        model, loads = Llama(*fields.pop("model")), [Load(*load) for load in fields.pop("loads")]
        return cls(model, loads=loads, **fields)


class Figures(NamedTuple):
    first_token_at: float
    """By `time.monotonic`, which all processes share."""
    speeds: list[float]
    """Tokens per second, for each load."""


def measure(job: Job) -> Figures:
    rng = np.random.default_rng(0)

    def seconds(requests: int, prompt: int, reply: int) -> float:
        """The prompts are new each time, so the prefix cache is on and never hits."""
        rows = rng.integers(job.model.vocabulary, size=(requests, prompt)).tolist()
        prompts = [TokensPrompt(prompt_token_ids=row) for row in rows]
        params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        assert all(len(output.outputs[0].token_ids) == reply for output in outputs)
        return elapsed

    def speed(load: Load) -> float:
        def best(reply: int) -> float:
            return min(seconds(load.requests, load.prompt, reply) for _ in range(load.runs))

        seconds(min(load.requests, 2), load.prompt, 2)
        if load.is_one_stream:
            return load.reply / (best(1 + load.reply) - best(1))
        return load.requests * (load.counts_prompts * load.prompt + load.reply) / best(load.reply)

    with tempfile.TemporaryDirectory() as folder:
        job.model.write_config(Path(folder))
        with LLM(
            folder,
            load_format="dummy",
            device="cuda",
            quantization=job.quantization,
            deterministic=job.deterministic,
            kv_cache_memory_bytes=job.kv_cache_bytes,
            max_num_batched_tokens=job.step_tokens,
        ) as llm:
            seconds(1, 8, 1)
            return Figures(time.monotonic(), [speed(load) for load in job.loads])


if __name__ == "__main__":
    print(json.dumps(measure(Job.from_json(sys.argv[1]))))
