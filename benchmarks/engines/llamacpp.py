"""llama.cpp through its C interface, with flash attention."""

import os
from collections.abc import Sequence

import llama_cpp
import numpy as np

from benchmarks.engines.slots import MAX_ROWS, Row, cache_tokens, num_slots
from benchmarks.job import Job


class LlamaCppSlots:
    def __init__(self, job: Job) -> None:
        self.version = llama_cpp.__version__
        self.is_unified = job.engine == "llama.cpp-unified"
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            os.fsencode(job.model), llama_cpp.llama_model_default_params()
        )
        if model is None:
            raise RuntimeError(f"llama.cpp cannot load {job.model}")
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        tests = llama_cpp.llama_model_is_hybrid, llama_cpp.llama_model_is_recurrent
        self.is_recurrent = any(test(model) for test in tests)

        params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = job.threads
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.kv_unified = self.is_unified
        params.n_seq_max = num_slots(job)
        caches = 1 if self.is_unified else params.n_seq_max
        params.n_ctx = caches * cache_tokens(job, is_unified=self.is_unified)
        params.n_batch = MAX_ROWS
        context = llama_cpp.llama_init_from_model(model, params)
        if context is None:
            raise RuntimeError("llama.cpp cannot allocate its context")
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._batch = llama_cpp.llama_batch_init(MAX_ROWS, 0, 1)

    def decode(self, rows: Sequence[Row]) -> list[int]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index] = row.token
            batch.pos[index] = row.position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = row.slot
            batch.logits[index] = row.draws
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        drawing = (index for index, row in enumerate(rows) if row.draws)
        logits = (llama_cpp.llama_get_logits_ith(self._context, index) for index in drawing)
        return [int(np.ctypeslib.as_array(each, (self._vocab_size,)).argmax()) for each in logits]

    def truncate(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"llama.cpp cannot cut a sequence to {length} tokens")

    def copy(self, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
