"""MiniLM against ONNX Runtime, from texts to unit vectors, at full precision and in 8 bits.

`python -m benchmarks.embeddings_onnx --text wikitext2/test.txt`, after `pip install onnxruntime`.
"""

import functools
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cyclopts
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.turns import seconds, take_turns
from tokenmill import LLM
from tokenmill.bench.files import read_text
from tokenmill.config.choices import Quantization
from tokenmill.config.machine import Machine

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_FILES: dict[Quantization | None, str] = {None: "model", "int8": "model_quantized"}

Vectors = NDArray[np.float32]


class Peer:
    """It sorts texts by their number of tokens, so that a batch has little padding.

    The graph is as exported: after `onnxruntime.transformers.optimizer`, it ran slower on a CPU.
    """

    def __init__(self, file: str, max_length: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = Machine().num_threads()
        path = hf_hub_download(EXPORT, f"onnx/{file}.onnx")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_length)

    def embed(self, texts: Sequence[str], batch_size: int) -> Vectors:
        ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(texts))]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        batches = (order[at : at + batch_size] for at in range(0, len(order), batch_size))
        sums = np.concatenate([self._sums([ids[index] for index in batch]) for batch in batches])
        units: Vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return units[np.argsort(order)]

    def _sums(self, batch: Sequence[list[int]]) -> Vectors:
        padded = np.zeros((len(batch), len(batch[-1])), np.int64)
        for row, ids in zip(padded, batch, strict=True):
            row[: len(ids)] = ids
        mask = np.minimum(padded, 1)
        inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
        (states,) = self._session.run(["last_hidden_state"], inputs)
        sums: Vectors = (mask.astype(np.float32)[:, None] @ states)[:, 0]
        return sums


def _ours(llm: LLM, texts: Sequence[str]) -> Vectors:
    outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs], np.float32)


def _rate(embed: Callable[[Sequence[str]], Vectors], calls: Sequence[Sequence[str]]) -> float:
    time.sleep(0.5)  # Until the threads of the contender before have stopped spinning.
    embed(calls[0][:8])
    return sum(map(len, calls)) / seconds(lambda: [embed(texts) for texts in calls])


def main(
    *, text: Path, count: int = 128, batch_sizes: tuple[int, ...] = (1, 8, 32), rounds: int = 3
) -> None:
    """The work is the first `count` paragraphs of `text` in one call, four times as many of its
    sentences in one call, and those sentences one to a call. Tokenizing is timed too.

    The peer runs at each of `batch_sizes`.
    """
    onnxruntime.disable_telemetry_events()
    lines = [line for line in map(str.strip, read_text(text).splitlines()) if len(line) > 100]
    sentences = re.split(r"(?<=\.) ", " ".join(lines))[: 4 * count]
    workloads = {
        "paragraphs": [lines[:count]],
        "sentences": [sentences],
        "sentences, one to a call": [[sentence] for sentence in sentences],
    }
    sample, exact = [*lines[:8], *sentences[:8]], None
    for quantization, file in _FILES.items():
        with LLM(MODEL, quantization=quantization) as llm:
            ours, peer = functools.partial(_ours, llm), Peer(file, llm.model_config.max_model_len)
            exact = peer.embed(sample, 8) if exact is None else exact
            errors = [
                np.linalg.norm(vectors - exact, axis=1).mean()
                for vectors in (ours(sample), peer.embed(sample, 8))
            ]
            print(f"\n{quantization or '16 bits'} against {file}.onnx")
            print("Mean distance from float32: tokenmill {:.4f}, the peer {:.4f}".format(*errors))
            for name, calls in workloads.items():
                print(f"{sum(map(len, calls))} {name}")
                contenders = {"tokenmill": functools.partial(_rate, ours, calls)}
                for size in batch_sizes if len(calls) == 1 else (1,):
                    theirs = functools.partial(peer.embed, batch_size=size)
                    contenders[f"ONNX Runtime, by {size}"] = functools.partial(_rate, theirs, calls)
                take_turns(contenders, rounds, "texts/s")


if __name__ == "__main__":
    cyclopts.run(main)
