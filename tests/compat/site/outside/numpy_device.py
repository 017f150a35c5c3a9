"""A device with its own `Ops`, in float64. It runs dense decoders, and decodes greedily."""

import dataclasses
import itertools

import numpy as np

from outside import calls
from tokenmill.backends.batch import NONE, Drawn, ForwardBatch
from tokenmill.config.sections import BLOCK_SIZE

MEMORY = 2**22


@dataclasses.dataclass(frozen=True)
class Indices:
    """Integers on the device. An array that skipped the conversion has no `values`."""

    values: np.ndarray


def _read(tensor):
    return tensor.read_float32().astype(np.float64)


def _log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _rotate(heads, angles):
    (cos, sin), (first, second) = np.split(angles[:, None], 2, -1), np.split(heads, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class NumpyOps:
    def __init__(self, group):
        self._group = group
        self.adapters = {}
        self.caches = []
        """Each is [blocks, keys and values, positions, heads, head size]."""

    def embedding(self, table, scale=1.0):
        rows = _read(table) * scale
        return lambda ids: rows[ids.values]

    def rotary(self, spec):
        def angles(batch):
            rows = batch.token_types.values if len(spec.frequencies) == 2 else 0
            turned = batch.positions.values[:, None] * spec.frequencies[rows]
            return np.hstack([np.cos(turned), np.sin(turned)]) * spec.magnitude

        return angles

    def norm(self, spec):
        weight = _read(spec.weight)
        return lambda x: x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + spec.eps) * weight

    def add_norm(self, spec, scale=1.0):
        norm = self.norm(spec)
        return lambda x, residual: (norm(total := self.add(x, residual, scale)), total)

    def linear(self, *parts, activation=None):
        assert activation is None
        layers = [self._project(part) for part in parts]
        return lambda x, slots: np.hstack([layer(x, slots) for layer in layers])

    def gated_linear(self, gate, up, activation):
        assert activation == "silu"
        gate, up = self._project(gate), self._project(up)
        return lambda x, slots: (y := gate(x, slots)) / (1 + np.exp(-y)) * up(x, slots)

    def head(self, projection, scale=1.0, soft_cap=None):
        assert (scale, soft_cap) == (1, None)
        return self._project(projection)

    def experts(self, spec):
        raise NotImplementedError

    def attention(self, spec, place):
        def attend(qkv, angles, batch):
            heads = qkv.reshape(len(qkv), -1, spec.head_dim)
            query, key, value = np.split(heads, [spec.num_heads, -spec.num_kv_heads], axis=1)
            query, key = _rotate(query, angles), _rotate(key, angles)
            cache, positions = self.caches[place.cache], batch.positions.values
            rows = np.repeat(batch.span_tables.values, np.diff(batch.span_offsets.values))
            tables = batch.block_tables.values[place.group, rows]
            for table, position, *pair in zip(tables, positions, key, value, strict=True):
                cache[table[position // BLOCK_SIZE], :, position % BLOCK_SIZE] = pair
            out = []
            for table, position, asked in zip(tables, positions, query, strict=True):
                blocks, offsets = np.divmod(np.arange(position + 1), BLOCK_SIZE)
                seen = cache[table[blocks], :, offsets]
                seen = seen.repeat(spec.num_heads // spec.num_kv_heads, axis=2)
                scores = np.einsum("hd,phd->hp", asked, seen[:, 0]) * spec.scale
                out.append(np.einsum("hp,phd->hd", np.exp(_log_softmax(scores)), seen[:, 1]))
            return np.reshape(out, (len(qkv), -1))

        return attend

    def add(self, x, residual, scale=1.0):
        return residual + x * scale

    def gather_rows(self, x, rows):
        return x[rows.values]

    def pool(self, x, pooling, batch):
        assert pooling == "last"
        return x[batch.logit_rows.values]

    def all_reduce(self, x):
        assert self._group.size == 1
        return x

    def _project(self, projection):
        weight = _read(projection.weight)

        def project(x, slots):
            y = x @ weight.T
            for slot, adapter in self.adapters.items():
                if delta := projection.delta_in(adapter):
                    y += (slots.values == slot)[:, None] * (x @ delta.down.T @ delta.up.T)
            return y

        return project


class NumpyRunner:
    def __init__(self, model, ops, shapes, num_blocks):
        self._model, self._ops = model, ops
        sizes = [int(np.prod(shape)) for shape in shapes]
        self._blocks = np.zeros((num_blocks, sum(sizes)))
        parts = np.split(self._blocks, list(itertools.accumulate(sizes))[:-1], axis=1)
        ops.caches = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def run(self, batch, draws, hidden=None):
        calls["run"] += 1
        assert not draws.temperatures[draws.targets == NONE].any()
        logprobs, drawn = _log_softmax(self._forward(batch, hidden)), Drawn.blank(draws)
        for row, scores in enumerate(logprobs):
            order, count = np.argsort(-scores), max(draws.num_top[row], 0)
            token = order[0] if draws.targets[row] == NONE else draws.targets[row]
            drawn.token_ids[row], drawn.logprobs[row] = token, scores[token]
            drawn.ranks[row] = 1 + order.tolist().index(token)
            drawn.top_ids[row, :count] = order[:count]
            drawn.top_logprobs[row, :count] = scores[order[:count]]
        return lambda: drawn

    def forward(self, batch, hidden=None):
        calls["forward"] += 1
        return self._forward(batch, hidden).astype(np.float32)

    def load_adapter(self, slot, adapter):
        calls["load_adapter"] += 1
        self._ops.adapters[slot] = adapter

    def copy_block(self, source, target):
        calls["copy_block"] += 1
        self._blocks[target] = self._blocks[source]

    def read_blocks(self, blocks):
        return self._blocks[list(blocks)].view(np.uint8)

    def write_blocks(self, blocks, data):
        self._blocks[list(blocks)] = data.view(np.float64)

    def close(self):
        calls["close"] += 1

    def _forward(self, batch, hidden):
        assert (0 if hidden is None else hidden.shape[1]) == self._model.input_width
        arrays = (getattr(batch, field.name) for field in dataclasses.fields(batch))
        return self._model.forward(ForwardBatch(*(Indices(a.copy()) for a in arrays)), hidden)


class NumpyBackend:
    arithmetic = "numpy, float64"
    overlaps = False

    def __init__(self, build, group):
        self._ops = NumpyOps(group)
        self._model = build(self._ops)
        self._shapes = [(2, BLOCK_SIZE, c.num_kv_heads, c.head_dim) for c in self._model.caches]
        self.block_bytes = 8 * sum(int(np.prod(shape)) for shape in self._shapes)

    def spare_memory(self, limits):
        return MEMORY

    def start(self, limits, num_blocks):
        return NumpyRunner(self._model, self._ops, self._shapes, num_blocks)


class NumpyPlatform:
    """It poses as an accelerator."""

    collectives = "gloo"
    visible_devices = "NUMPY_VISIBLE_DEVICES"
    ray_resource = "NUMPY"

    def count_devices(self):
        return 1

    def free_memory(self, config):
        return MEMORY

    def load(self, config, build, group):
        return NumpyBackend(build, group)


NUMPY = NumpyPlatform()
