"""A stretch of the graph between two splits, compiled for each size and range."""

from collections.abc import Sequence
from typing import Protocol

from torch import fx

from tokenmill.backends.torch.compilation.graphs import Compiled, Value
from tokenmill.backends.torch.compilation.shapes import Signature
from tokenmill.backends.torch.compilation.tracing import Example, any_count
from tokenmill.config.compilation import CAPTURE_SIZES, CompileRange
from tokenmill.errors import ConfigError


class PieceCompiler(Protocol):
    def __call__(
        self, graph: fx.GraphModule, examples: Sequence[Example], counts: CompileRange, name: str
    ) -> Compiled:
        """`name` is the same for two graphs only if they compute the same from the same inputs."""


class Piece:
    """Weights are arguments, so one piece serves all the layers that are alike."""

    def __init__(
        self,
        traced: fx.Graph,
        compile_sizes: Sequence[int | str] | None,
        ranges: Sequence[CompileRange],
    ) -> None:
        inputs = traced.find_nodes(op="placeholder")
        self.signature = Signature([node.meta["example_value"] for node in inputs])
        self.graph = _anonymous(traced)
        self.name = f"{self.graph.code}\n{self.signature.inputs}"
        self.uncompiled: Compiled = self.graph.forward
        sizes = [_exact(size) for size in compile_sizes or ()]
        self._counts = list(dict.fromkeys([*sizes, *ranges]))
        self._compiled: dict[CompileRange, Compiled] = {}
        # A step without logit rows has nothing to compute, and is not worth compiling.
        self._by_count: dict[int, Compiled] = {0: self.uncompiled}

    def compile(self, compiler: PieceCompiler, args: Sequence[Value]) -> None:
        """For every size and range that is not compiled yet. `args` are those of any one call."""
        for counts in self._counts:
            if counts not in self._compiled:
                with any_count():
                    examples = self.signature.examples(counts, args)
                    self._compiled[counts] = compiler(self.graph, examples, counts, self.name)

    def __call__(self, *args: Value) -> Sequence[Value]:
        count = self.signature.count(args)
        if count not in self._by_count:
            self._by_count[count] = self._choose(count)
        return self._by_count[count](*args)

    def _choose(self, count: int) -> Compiled:
        for counts, compiled in self._compiled.items():  # exact sizes come first
            if counts.start <= count <= counts.end:
                return compiled
        known = ", ".join(f"{start} to {end}" for start, end in self._compiled) or "none"
        raise RuntimeError(f"a piece got {count} rows, but is compiled for {known}")


def _exact(size: int | str) -> CompileRange:
    if size == CAPTURE_SIZES:
        raise ConfigError(
            f"a piece got {size!r} in compile_sizes; plan_compilation expands it into numbers"
        )
    if isinstance(size, str):
        raise ConfigError(f"a piece takes only numbers in compile_sizes, got {size!r}")
    return CompileRange(size, size)


def _anonymous(traced: fx.Graph) -> fx.GraphModule:
    """A copy that returns a tuple, without the names of its place in the model."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in traced.nodes:
        name = f"v{len(copies)}"
        args = tuple(fx.map_arg(arg, copies.__getitem__) for arg in node.args)
        kwargs = {key: fx.map_arg(arg, copies.__getitem__) for key, arg in node.kwargs.items()}
        if node.op == "output":
            graph.output(tuple(args[0]) if isinstance(args[0], tuple | list) else args)
        else:
            target = name if node.op == "placeholder" else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs, name)
            if "example_value" in node.meta:  # Inductor's cache refuses a graph without them
                copies[node].meta["example_value"] = node.meta["example_value"]
    return fx.GraphModule({}, graph)
