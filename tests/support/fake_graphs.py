"""Capture and replay on the CPU, with the ways in which CUDA graphs go wrong."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HOST_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class _NoHostReads(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in _HOST_READS, f"{op} waits for the device, which a capture forbids"
        return op(*args, **(kwargs or {}))


def _tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _spoil(tensors):
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


class FakeGraphPool:
    """A replay reads the tensors that the capture read, and writes those that it returned.

    Results hold garbage until the first replay, and borrowed ones again once the replays leave the
    order of capture. Unlike a real graph, a replay runs the Python code again.
    """

    def __init__(self):
        self.captures = 0
        self.replays = 0
        self._borrowed = []
        self._last = -1

    def capture(self, run):
        with _NoHostReads():
            result = run()
        outputs, index = _tensors(result), self.captures
        self.captures += 1
        _spoil(outputs)

        def replay():
            if index != self._last + 1:
                _spoil(self._borrowed)
            self._last = index
            self.replays += 1
            for output, fresh in zip(outputs, _tensors(run()), strict=True):
                output.copy_(fresh)

        return replay, result

    def borrow(self, tensor):
        self._borrowed.append(tensor)
        return tensor
