"""Restores the in-place ops that functionalization turned into copies.

Functionalization spells `op(x)` as `_, new_x = auto_functionalized_v2(op, _all_bases=[x], ...)`,
which copies `x`; if `x` is an input of the graph, it ends with `x.copy_(new_x)`.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._ops import OpOverload

from tokenmill.backends.torch.compilation.passes import InductorPass

_T = TypeVar("_T")
_COPY = torch.ops.aten.copy_.default


class RestoreInPlace(InductorPass):
    """It must run last, since other passes take the graph to be functional.

    A copy stays where the old value is still read, and where an op writes to a view or a list.
    """

    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=auto_functionalized_v2):
            op, bases = node.args[0], node.kwargs["_all_bases"]
            if not isinstance(op, OpOverload) or _direct(op, node.kwargs, bases) is None:
                continue
            if all(_may_overwrite(base, node) for base in bases):
                _call_directly(graph, node, op, bases)
        for copy in graph.find_nodes(op="call_function", target=_COPY):
            if copy.args[0] is copy.args[1]:
                copy.replace_all_uses_with(copy.args[0])
                graph.erase_node(copy)


def _direct(
    op: OpOverload, given: Mapping[str, _T], bases: Sequence[_T]
) -> tuple[tuple[_T, ...], dict[str, _T]] | None:
    """The op's own arguments and keywords, if it writes only to whole tensors."""
    rest = {name: value for name, value in given.items() if name != "_all_bases"}
    keywords = {}
    for argument in op._schema.arguments:
        if argument.name in rest:
            keywords[argument.name] = rest.pop(argument.name)
        elif isinstance(index := rest.pop(f"_{argument.name}_base_index", ""), int):
            keywords[argument.name] = bases[index]
        elif index is None:  # an optional tensor that was left out
            keywords[argument.name] = given[f"_{argument.name}_base_index"]
        else:
            return None
    args = tuple(keywords.pop(each.name) for each in op._schema.arguments if not each.kwarg_only)
    return None if rest else (args, keywords)


def _may_overwrite(base: fx.Node, writer: fx.Node) -> bool:
    if base.op == "get_attr" or _is_view(base):
        return False
    aliases = set(_aliases(base))
    arguments: list[fx.Node] = []
    fx.map_arg(writer.kwargs, arguments.append)
    if sum(argument in aliases for argument in arguments) > 1:
        return False
    later = {user for alias in aliases for user in alias.users if user > writer}
    write_backs = {user for user in later if user.target is _COPY and user.args[0] is base}
    # An input without a write-back belongs to the caller: the op worked on a clone of it.
    return later == write_backs and (base.op != "placeholder" or bool(write_backs))


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or node.target is torch.ops.aten._unsafe_view.default
    )


def _aliases(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in filter(_is_view, node.users):
        yield from _aliases(user)


def _call_directly(
    graph: fx.Graph, node: fx.Node, op: OpOverload, bases: Sequence[fx.Node]
) -> None:
    num_results = max(1, len(op._schema.returns))
    arguments = _direct(op, node.kwargs, bases)
    assert arguments is not None
    with graph.inserting_before(node):
        call = graph.call_function(op, *arguments)
    results = node.meta["val"][:num_results]
    call.meta["val"] = results[0] if num_results == 1 else results
    if "eager_input_vals" in node.meta:  # from these Inductor learns the strides that `op` expects
        _, kwargs = node.meta["eager_input_vals"]
        call.meta["eager_input_vals"] = _direct(op, kwargs, kwargs["_all_bases"])
    for item in list(node.users):
        index = item.args[1]
        assert isinstance(index, int)
        if 1 < num_results > index:
            item.update_arg(0, call)
        else:
            item.replace_all_uses_with(call if index < num_results else bases[index - num_results])
            graph.erase_node(item)
    graph.erase_node(node)
