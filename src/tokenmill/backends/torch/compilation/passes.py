"""Passes over the functional graph that Inductor is about to lower. `InductorPass` is public."""

import abc
import contextlib
import hashlib
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Self

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from tokenmill.config.compilation import CompileRange
from tokenmill.errors import ConfigError


class InductorPass(CustomGraphPass):
    """The base class of the passes in `compilation_config["inductor_passes"]`."""

    _arguments: str

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        instance = super().__new__(cls)
        instance._arguments = repr((args, sorted(kwargs.items())))
        return instance

    @abc.abstractmethod
    def __call__(self, graph: fx.Graph) -> None:
        """Change a graph of ATen ops in place. Each node's `meta["val"]` is a fake result."""

    def is_applicable_for_range(self, compile_range: CompileRange) -> bool:
        """Whether to run on the code for these token counts."""
        return True

    def uuid(self) -> str:
        """Keys the cache. It covers the source and the constructor's arguments; add what else
        changes the result."""
        return digest(self._arguments, *source_of(type(self)))


class _Plain(InductorPass):
    """Any callable that takes a graph."""

    def __init__(self, function: Callable[[fx.Graph], object]) -> None:
        self._function = function

    def __call__(self, graph: fx.Graph) -> None:
        self._function(graph)

    def uuid(self) -> str:
        function = self._function
        if isinstance(function, CustomGraphPass) and (own := function.uuid()) is not None:
            return digest(repr(own))
        if isinstance(function, types.FunctionType):
            bound = [cell.cell_contents for cell in function.__closure__ or ()]
            return digest(repr((bound, function.__defaults__)), *source_of(function))
        return digest(repr(function), *source_of(type(function)))


def load_pass(name: str, given: object) -> InductorPass:
    """From a pass, its class, a function, or the dotted path of any of them."""
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
        found = found() if isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"compilation_config: cannot load the pass {name!r} from {given!r}: {error}"
        ) from error
    if not callable(found):
        raise ConfigError(
            f"compilation_config: the pass {name!r} must be an InductorPass, a function of an FX "
            f"graph, or the dotted path of either, got {found!r}"
        )
    return found if isinstance(found, InductorPass) else _Plain(found)


def digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def source_of(code: type | types.FunctionType) -> Iterator[str]:
    """The whole modules that define it and its bases, since it may call anything in them."""
    for part in code.__mro__ if isinstance(code, type) else [code]:
        yield part.__qualname__
        with contextlib.suppress(OSError, TypeError):  # built in, or typed at a prompt
            yield inspect.getsource(inspect.getmodule(part) or part)
        # The bytecode serves where there is no source, and tells a module's lambdas apart.
        for member in vars(part).values() if isinstance(part, type) else [part]:
            if isinstance(member, types.FunctionType):
                yield _spell(member.__code__)


def _spell(code: types.CodeType) -> str:
    constants = (_spell(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    ordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
    return repr((code.co_code, code.co_names, ordered))
