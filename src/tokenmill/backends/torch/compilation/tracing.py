"""Dynamo with symbolic counts of rows."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ParamSpec, Protocol, TypeVar

import torch
import torch._dynamo
import torch.fx.experimental._config as shape_config
from torch import Tensor, fx
from torch._dynamo.eval_frame import remove_from_cache

from tokenmill.backends.torch.compilation.graphs import Compiled

_P = ParamSpec("_P")
_R = TypeVar("_R")

Example = Tensor | torch.SymInt | int
Axes = Iterable[tuple[Tensor, int]]


class GraphCompiler(Protocol):
    """A backend of `torch.compile`."""

    def __call__(self, graph: fx.GraphModule, examples: Sequence[Example], /) -> Compiled: ...


def trace_once(
    function: Callable[_P, _R], compiler: GraphCompiler, varying: Callable[_P, Axes]
) -> Callable[_P, _R]:
    """`function`, traced by its first call and never again, whatever the later counts.

    `varying` takes the same arguments, and names the axes whose lengths may change. Nothing else
    may, and nothing is checked. A function that branches on one of those lengths is refused.
    """
    traced = False

    def compile_once(graph: fx.GraphModule, examples: Sequence[Example]) -> Compiled:
        if traced:
            raise RuntimeError(f"{function!r} was about to be traced a second time")
        _refuse_branches(examples)
        return compiler(graph, examples)

    compiled = _compile(function, compile_once, keep_guards=False)
    first = _symbolic(compiled, varying)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        nonlocal traced
        if traced:
            return compiled(*args, **kwargs)
        result = first(*args, **kwargs)
        traced = True
        return result

    return call


def trace_guarded(
    function: Callable[_P, _R], compiler: GraphCompiler, varying: Callable[_P, Axes]
) -> Callable[_P, _R]:
    """The same, but Dynamo checks its assumptions at each call, and traces again if one fails."""
    compiled = _compile(function, compiler, keep_guards=True)
    return functools.wraps(function)(_symbolic(compiled, varying))


@contextlib.contextmanager
def any_count() -> Iterator[None]:
    """By default a symbolic length stands for 2 or more, and code may be wrong for 0 and 1."""
    before, shape_config.backed_size_oblivious = shape_config.backed_size_oblivious, True
    try:
        yield
    finally:
        shape_config.backed_size_oblivious = before


def _symbolic(compiled: Callable[_P, _R], varying: Callable[_P, Axes]) -> Callable[_P, _R]:
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for tensor, axis in varying(*args, **kwargs):
            torch._dynamo.mark_dynamic(tensor, axis)
        with any_count():
            return compiled(*args, **kwargs)

    return call


def _compile(
    function: Callable[_P, _R], compiler: GraphCompiler, keep_guards: bool
) -> Callable[_P, _R]:
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    # Dynamo keeps its results on the code object, and only a few on each. Models must not share.
    entry.__code__ = entry.__code__.replace()
    held = [compiler]
    compiled = torch.compile(
        entry,
        backend=lambda graph, examples: held[0](graph, examples),
        fullgraph=True,
        dynamic=False,
        options={"guard_filter_fn": lambda guards: [keep_guards] * len(guards)},
    )

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return compiled(*args, **kwargs)

    # Dynamo never lets go of a backend or of those results, and both lead to the weights.
    weakref.finalize(call, held.clear).atexit = False
    weakref.finalize(call, remove_from_cache, entry.__code__).atexit = False
    return call


def _refuse_branches(examples: Sequence[Example]) -> None:
    """Without its guard, such a branch would be taken for every count."""
    counts = [value.node for value in examples if isinstance(value, torch.SymInt)]
    for guard in counts[0].shape_env.guards if counts else ():
        # Most only say that two inputs are equally long.
        symbols = sorted(guard.expr.free_symbols, key=str)
        condition = guard.expr.subs(dict.fromkeys(symbols, symbols[0]))
        if not all(condition.subs(symbols[0], count) for count in (*range(1, 257), 2**20)):
            raise RuntimeError(f"the traced code depends on a count: {guard.expr}, at {guard.sloc}")
