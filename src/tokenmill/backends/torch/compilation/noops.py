"""Removes reshapes and slices that change nothing, and hide patterns from later passes."""

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tokenmill.backends.torch.compilation.passes import InductorPass

_aten = torch.ops.aten
_RESHAPES = (_aten.reshape.default, _aten.view.default, _aten._unsafe_view.default)


class RemoveNoOps(InductorPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target not in (*_RESHAPES, _aten.slice.Tensor):
                continue
            source = node.all_input_nodes[0]
            if node.target in _RESHAPES and source.target in _RESHAPES:
                # Only the last shape counts. The first may have copied, so a view may not do.
                between, source = source, source.all_input_nodes[0]
                node.target = _aten.reshape.default
                node.update_arg(0, source)
                if not between.users:
                    graph.erase_node(between)
            if _same_shape(source.meta["val"], node.meta["val"]):
                node.replace_all_uses_with(source)
                graph.erase_node(node)


def _same_shape(a: Tensor, b: Tensor) -> bool:
    """For every value of the symbols."""
    return a.ndim == b.ndim and all(
        statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True)
    )
