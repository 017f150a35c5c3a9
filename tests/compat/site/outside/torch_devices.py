"""Two devices over `TorchBackend`: one overrides kernels, and one wraps the whole backend."""

import torch

from outside import calls
from tokenmill.backends.torch.backend import Device, TorchBackend
from tokenmill.backends.torch.kernels import Kernels

MEMORY = 2**30


class OwnKernels(Kernels):
    def product(self, x, matrix, bias=None):
        calls["product"] += 1
        y = x @ matrix.dense(x.dtype).T
        return y if bias is None else y + bias

    def norm(self, x, norm):
        calls["norm"] += 1
        assert (norm.bias, norm.centered) == (None, False)
        return torch.nn.functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)

    def attend(self, out, query, key, value, batch, cache, layer):
        calls["attend"] += 1
        assert query.shape == (len(batch.token_slots), layer.spec.num_heads, layer.spec.head_dim)
        super().attend(out, query, key, value, batch, cache, layer)


class WrappingBackend:
    def __init__(self, inner):
        self._inner = inner
        self.arithmetic = f"wrapped {inner.arithmetic}"
        self.block_bytes, self.overlaps = inner.block_bytes, inner.overlaps

    def spare_memory(self, limits):
        return self._inner.spare_memory(limits)

    def start(self, limits, num_blocks):
        return WrappingRunner(self._inner.start(limits, num_blocks))


class WrappingRunner:
    def __init__(self, inner):
        self._inner = inner

    def run(self, batch, draws, hidden=None):
        calls["run"] += 1
        return self._inner.run(batch, draws, hidden)

    def forward(self, batch, hidden=None):
        calls["forward"] += 1
        return self._inner.forward(batch, hidden)

    def load_adapter(self, slot, adapter):
        calls["load_adapter"] += 1
        self._inner.load_adapter(slot, adapter)

    def copy_block(self, source, target):
        calls["copy_block"] += 1
        self._inner.copy_block(source, target)

    def read_blocks(self, blocks):
        return self._inner.read_blocks(blocks)

    def write_blocks(self, blocks, data):
        self._inner.write_blocks(blocks, data)

    def close(self):
        calls["close"] += 1
        self._inner.close()


class TorchPlatform:
    collectives = "gloo"
    visible_devices = None
    ray_resource = "CPU"

    def __init__(self, kernels, wrap):
        self._kernels, self._wrap = kernels, wrap

    def count_devices(self):
        return 1

    def free_memory(self, config):
        return MEMORY

    def load(self, config, build, group):
        device = Device(torch.device("cpu"), torch.float32, self._kernels, lambda: MEMORY)
        return self._wrap(TorchBackend(device, config, build, group))


KERNELS = TorchPlatform(OwnKernels(), lambda backend: backend)
WRAPPER = TorchPlatform(Kernels(), WrappingBackend)
