"""Constrained against unconstrained decoding: `python benchmarks/structured_output.py [MODEL]`.

Both runs have the same prompts, already cached, and the same number of tokens in each reply.
"""

import statistics
import sys
import time
from collections.abc import Sequence

from tokenmill import LLM, SamplingParams, StructuredOutputsParams

ROUNDS = 5
TOKENS = 48
TEXT = {"type": "string"}
SIGHT = {
    "type": "object",
    "properties": {"name": TEXT, "year": {"type": "integer"}, "description": TEXT},
    "required": ["name", "year", "description"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": SIGHT, "minItems": 8}
CITIES = ["Paris", "Rome", "Cairo", "Tokyo", "Lima", "Delhi", "Oslo", "Boston"]


def rate(llm: LLM, prompts: Sequence[str], form: StructuredOutputsParams | None) -> float:
    """Generated tokens per second."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    params = SamplingParams(
        temperature=0, max_tokens=TOKENS, ignore_eos=True, structured_outputs=form
    )
    start = time.perf_counter()
    llm.chat(chats, params, use_tqdm=False)
    return len(prompts) * TOKENS / (time.perf_counter() - start)


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    form = StructuredOutputsParams(json=SCHEMA)
    prompts = [f"List the best sights of {city} as JSON." for city in CITIES]
    with LLM(model) as llm:
        for batch in (prompts[:1], prompts):
            rate(llm, batch, form)
            rounds = [(rate(llm, batch, None), rate(llm, batch, form)) for _ in range(ROUNDS)]
            free, bound = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            shares = sorted(second / first for first, second in rounds)
            print(
                f"{len(batch):2} streams: {free:.1f} tokens/s free, {bound:.1f} constrained; "
                f"share {statistics.median(shares):.1%} ({shares[0]:.1%} to {shares[-1]:.1%})"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
