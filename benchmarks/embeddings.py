"""Texts of mixed length, against sentence-transformers.

`python -m benchmarks.embeddings --text wikitext2/test.txt`
"""

import functools
from pathlib import Path

import cyclopts
import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.turns import seconds, take_turns
from tokenmill import LLM
from tokenmill.bench.files import read_text
from tokenmill.config.machine import Machine


def main(
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    *,
    text: Path,
    count: int = 256,
    batch_sizes: tuple[int, ...] = (8, 32),
    rounds: int = 3,
) -> None:
    """The texts are the first lines of `text`: headings and paragraphs. Tokenizing is timed too.

    The peer sorts texts by length, and runs at each of `batch_sizes`; its default is 32.
    """
    torch.set_num_threads(Machine().num_threads())
    texts = [line for line in map(str.strip, read_text(text).splitlines()) if line][:count]
    llm, peer = LLM(model), SentenceTransformer(model, device="cpu")
    embed = functools.partial(llm.embed, texts, truncate_prompt_tokens=-1, use_tqdm=False)

    outputs = embed()
    lengths = [len(output.prompt_token_ids) for output in outputs]
    vectors = np.array([output.outputs.embedding for output in outputs[:32]])
    difference = np.abs(vectors - np.asarray(peer.encode(texts[:32]))).max()
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    print(f"The first vectors differ from the peer's by at most {difference:.1e}")

    def theirs(batch_size: int) -> float:
        return len(texts) / seconds(lambda: peer.encode(texts, batch_size=batch_size))

    peers = {f"sentence-transformers, by {n}": functools.partial(theirs, n) for n in batch_sizes}
    take_turns({"tokenmill": lambda: len(texts) / seconds(embed), **peers}, rounds, "texts/s")


if __name__ == "__main__":
    cyclopts.run(main)
