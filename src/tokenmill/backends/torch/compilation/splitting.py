"""The backend of mode 3: it splits the graph at attention, and compiles the pieces between."""

from collections.abc import Sequence

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from tokenmill.backends.torch.compilation.graphs import Compiled, PieceGraphs, Value
from tokenmill.backends.torch.compilation.piece import Piece, PieceCompiler
from tokenmill.backends.torch.compilation.shapes import Signature
from tokenmill.backends.torch.compilation.tracing import Example
from tokenmill.backends.torch.opaque import SPLITS
from tokenmill.config.compilation import CompilationPlan


class PiecewiseBackend:
    def __init__(
        self,
        plan: CompilationPlan,
        compiler: PieceCompiler,
        graphs: PieceGraphs | None,
        traced_tokens: int,
    ) -> None:
        self._plan = plan
        self._compiler = compiler
        self._graphs = graphs
        self._traced_tokens = traced_tokens

    def __call__(self, graph: fx.GraphModule, examples: Sequence[Example]) -> Compiled:
        whole = split_module(graph, graph, _partitions(graph.graph).__getitem__, None, True)
        pieces: dict[str, Piece] = {}
        for name, part in whole.named_children():
            assert isinstance(part, fx.GraphModule)
            if any(map(_splits, part.graph.nodes)):
                vars(whole)[name] = part.forward  # found before the module, and cheaper to call
            else:
                piece = Piece(part.graph, self._plan.compile_sizes, self._plan.ranges)
                is_single = isinstance(part.graph.output_node().args[0], fx.Node)
                # By its place, since one piece may serve tokens here and logit rows there.
                per_token = piece.signature.traced_count == self._traced_tokens
                shared = pieces.setdefault(piece.name, piece)
                self._install(whole, name, shared, is_single=is_single, per_token=per_token)
        for module in (whole, *whole.children()):
            assert isinstance(module, fx.GraphModule)
            for node in module.graph.nodes:
                node.meta.clear()  # Dynamo's notes would keep the weights in memory
        run: Compiled = whole.forward
        return run

    def _install(
        self, whole: fx.GraphModule, name: str, piece: Piece, *, is_single: bool, per_token: bool
    ) -> None:
        """The first call, which is the traced one, brings the weights that compiling needs."""
        run: Compiled = piece
        if self._graphs is not None and per_token:  # logit rows are not padded
            run = self._graphs.wrap(piece, piece.signature.varying)

        def first(*args: Value) -> Value | Sequence[Value]:
            piece.compile(self._compiler, args)
            vars(whole)[name] = (lambda *later: run(*later)[0]) if is_single else run
            outputs = piece.uncompiled(*args)
            return outputs[0] if is_single else outputs

        vars(whole)[name] = first


def _partitions(graph: fx.Graph) -> dict[fx.Node, int]:
    """Even numbers for pieces, and odd ones for the runs of splitting ops between them.

    A piece is compiled for one count of rows, so it also ends where the ops turn to another.
    """
    numbers: dict[fx.Node, int] = {}
    current, count = 0, None
    for node in graph.nodes:
        if _splits(node) != current % 2:
            current, count = current + 1, None
        value = node.meta.get("example_value")
        if node.op != "placeholder" and not _splits(node) and isinstance(value, torch.Tensor):
            own = Signature([value]).traced_count
            current += 2 * (None not in (own, count) and own != count)
            count = own or count
        numbers[node] = current
    return numbers


def _splits(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and SPLITS in node.target.tags
