"""All threads against one, beside other busy processes: `python -m benchmarks.busy_cores`."""

import contextlib
import functools
import subprocess
import sys
from collections.abc import Iterator

import cyclopts

from benchmarks.turns import seconds, take_turns
from tokenmill import LLM, SamplingParams, TokensPrompt
from tokenmill.config.choices import Quantization
from tokenmill.config.machine import Machine

# It also ends if this process is killed.
BUSY_LOOP = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen([sys.executable, "-c", BUSY_LOOP], stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout is not None
            process.stdout.readline()
        yield


def rate(llm: LLM, prompt_tokens: int, output_tokens: int) -> float:
    prompt = TokensPrompt(prompt_token_ids=list(range(100, 100 + prompt_tokens)))
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    elapsed = seconds(lambda: llm.generate(prompt, params, use_tqdm=False))
    return max(prompt_tokens, output_tokens) / elapsed


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    *,
    quantization: Quantization | None = "int8",
    busy: tuple[int, ...] = (0, 1, 2, 4),
    rounds: int = 5,
) -> None:
    """Times decoding and a prompt beside each number of `busy` processes."""
    engines = {
        threads: LLM(
            model,
            quantization=quantization,
            num_threads=threads,
            enable_prefix_caching=False,
            max_model_len=512,
        )
        for threads in (Machine().num_threads(), 1)
    }
    for llm in engines.values():
        rate(llm, 256, 2)
    for count in busy:
        with busy_processes(count):
            for name, lengths in {"decode": (1, 64), "prefill": (256, 1)}.items():
                print(f"{name}, beside {count} busy processes")
                contenders = {
                    f"num_threads={threads}": functools.partial(rate, llm, *lengths)
                    for threads, llm in engines.items()
                }
                take_turns(contenders, rounds, "tokens/s")


if __name__ == "__main__":
    cyclopts.run(main)
