"""llama.cpp through its C interface: one batch for all requests, and shared prefixes kept."""

import os
from collections.abc import Iterable, Sequence

import llama_cpp
import numpy as np

from benchmarks.engines import common_length
from benchmarks.job import Batch, Job


class LlamaCppRunner:
    """Sequences have a cache each, or one between them if the engine is `llama.cpp-unified`.

    The cache is no larger than the job needs, because llama.cpp touches all of it.
    """

    def __init__(self, job: Job) -> None:
        self.version = llama_cpp.__version__
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            os.fsencode(job.model), llama_cpp.llama_model_default_params()
        )
        if model is None:
            raise RuntimeError(f"llama.cpp cannot load {job.model}")
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = job.threads
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.kv_unified = job.engine == "llama.cpp-unified"
        params.n_seq_max = max(len(batch.prompts) for batch in job.batches)
        if params.kv_unified:
            params.n_ctx = max(
                sum(batch.lengths) - (len(batch.prompts) - 1) * common_length(batch.prompts)
                for batch in job.batches
            )
        else:
            params.n_ctx = params.n_seq_max * max(max(batch.lengths) for batch in job.batches)
        params.n_batch = self._capacity = min(params.n_batch, params.n_ctx)
        context = llama_cpp.llama_init_from_model(model, params)
        if context is None:
            raise RuntimeError("llama.cpp cannot allocate its context")
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._batch = llama_cpp.llama_batch_init(self._capacity, 0, 1)
        self._sequences: list[list[int]] = [[]]

    def generate(self, batch: Batch) -> list[list[int]]:
        prompts = batch.prompts
        start = common_length([self._sequences[0], *prompts])
        for index in range(len(self._sequences)):
            llama_cpp.llama_memory_seq_rm(self._memory, index, 0 if index else start, -1)
        self._sequences = sequences = [list(prompt) for prompt in prompts]

        if len(prompts) > 1 and (shared := common_length(prompts)):
            self._compute((0, position) for position in range(start, shared))
            for index in range(1, len(prompts)):
                llama_cpp.llama_memory_seq_cp(self._memory, 0, index, -1, -1)
            start = shared
        for index, prompt in enumerate(prompts):
            self._compute((index, position) for position in range(start, len(prompt)))
        for step in range(1, max(batch.output_lens)):
            live = [index for index, count in enumerate(batch.output_lens) if step < count]
            self._compute((index, len(sequences[index]) - 1) for index in live)
        return [tokens[len(prompt) :] for tokens, prompt in zip(sequences, prompts, strict=True)]

    def _compute(self, places: Iterable[tuple[int, int]]) -> None:
        """Run (sequence, position) pairs. A sequence's last position draws its next token."""
        rows = list(places)
        for first in range(0, len(rows), self._capacity):
            self._decode(rows[first : first + self._capacity])

    def _decode(self, places: Sequence[tuple[int, int]]) -> None:
        batch, drawing = self._batch, []
        batch.n_tokens = len(places)
        for row, (index, position) in enumerate(places):
            tokens = self._sequences[index]
            batch.token[row] = tokens[position]
            batch.pos[row] = position
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = index
            batch.logits[row] = position == len(tokens) - 1
            if batch.logits[row]:
                drawing.append((row, tokens))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        for row, tokens in drawing:
            logits = llama_cpp.llama_get_logits_ith(self._context, row)
            tokens.append(int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax()))
