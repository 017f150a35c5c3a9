"""ik_llama.cpp through its library, with flash attention and run-time repacking."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_void_p

import numpy as np

from benchmarks.engines.slots import MAX_ROWS, Row, cache_tokens, num_slots
from benchmarks.job import Job

_MOST_RECURRENT_SLOTS = 10
"""Its graph repeats each recurrent layer for every sequence of a call, and overflows with more."""


class IkLlamaCppSlots:
    """Its own batching has one unified cache, where a query also pays for other sequences' keys.

    So `split` gives each slot a context over the same weights, and a step runs them in turn.
    """

    version = "as built"
    """The library has no call that names its version."""

    def __init__(self, job: Job) -> None:
        self.is_unified = job.engine == "ik_llama.cpp-unified"
        # A symbol that the bridge lacks is found in libllama, which it is linked with.
        self._library = library = ctypes.CDLL(job.library)
        library.bridge_load.restype = library.bridge_context.restype = c_void_p
        library.bridge_copy.restype = library.llama_model_has_recurrent.restype = ctypes.c_bool
        library.llama_get_logits_ith.restype = ctypes.POINTER(ctypes.c_float)

        model = c_void_p(library.bridge_load(os.fsencode(job.model)))
        if not model:
            raise RuntimeError(f"ik_llama.cpp cannot load {job.model}")
        self._vocab_size = int(library.llama_n_vocab(model))
        self.is_recurrent = bool(library.llama_model_has_recurrent(model))
        count, slots = (1, num_slots(job)) if self.is_unified else (num_slots(job), 1)
        sizes = job.threads, cache_tokens(job, is_unified=self.is_unified), MAX_ROWS, slots
        self._contexts = [c_void_p(library.bridge_context(model, *sizes)) for _ in range(count)]
        if not all(self._contexts):
            raise RuntimeError("ik_llama.cpp cannot allocate its context")

    def decode(self, rows: Sequence[Row]) -> list[int]:
        slots, tokens = dict.fromkeys(row.slot for row in rows), []
        if self.is_unified:
            calls = -(-len(slots) // _MOST_RECURRENT_SLOTS) if self.is_recurrent else 1
            size = -(-len(rows) // calls)
            for first in range(0, len(rows), size):
                tokens += self._decode(self._contexts[0], rows[first : first + size])
            return tokens
        for slot in slots:
            own = [row._replace(slot=0) for row in rows if row.slot == slot]
            tokens += self._decode(self._contexts[slot], own)
        return tokens

    def truncate(self, slot: int, length: int) -> None:
        context, sequence = (0, slot) if self.is_unified else (slot, 0)
        self._library.llama_kv_cache_seq_rm(self._contexts[context], sequence, length, -1)

    def copy(self, source: int, target: int) -> None:
        if self.is_unified:
            self._library.llama_kv_cache_seq_cp(self._contexts[0], source, target, -1, -1)
        elif not self._library.bridge_copy(self._contexts[source], self._contexts[target]):
            raise RuntimeError("ik_llama.cpp cannot copy a sequence")

    def _decode(self, context: c_void_p, rows: Sequence[Row]) -> list[int]:
        table = np.array(rows, np.int32)
        if status := self._library.bridge_decode(context, c_void_p(table.ctypes.data), len(rows)):
            raise RuntimeError(f"llama_decode returned {status}")
        drawing = (index for index, row in enumerate(rows) if row.draws)
        logits = (self._library.llama_get_logits_ith(context, index) for index in drawing)
        return [int(np.ctypeslib.as_array(each, (self._vocab_size,)).argmax()) for each in logits]
