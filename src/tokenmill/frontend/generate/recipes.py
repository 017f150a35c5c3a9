"""Takes constraints to another process. A compiled grammar cannot be pickled, so it is rebuilt."""

import io
import pickle
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.frontend.runtime.threads import Lane
from tokenmill.frontend.types.structured import StructuredOutputsParams
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.step import TokenMask

_MOST_KEPT = 16


class Recipe(NamedTuple):
    """The arguments of `ConstraintBuilder.build`."""

    structured_outputs: StructuredOutputsParams | None
    allowed_token_ids: Collection[int] | None
    bad_words: Sequence[str] | None
    stop_token_ids: Collection[int]
    prompt_token_ids: Sequence[int]
    thinking_token_budget: int | None
    reasoning_parser: str | None


class ConstraintState(NamedTuple):
    key: bytes
    """Names the recipe."""
    recipe: bytes
    """Pickled while its request is prepared, so that a failure there ends only that request."""
    lane: Lane
    """By how long the recipe may take to build."""
    token_ids: tuple[int, ...] = ()
    """Those that the constraint has taken since it was built."""


class Packed(NamedTuple):
    pickled: bytes
    """Each `PortableConstraint` in it is an index into `states`."""
    states: Sequence[ConstraintState]

    @property
    def lane(self) -> Lane:
        return max((state.lane for state in self.states), default=Lane.SHORT)


class PortableConstraint:
    """It only notes its tokens, since another process computes its masks."""

    def __init__(self, start: TokenConstraint, state: ConstraintState) -> None:
        self._start, self.state = start, state

    @classmethod
    def of(cls, start: TokenConstraint, recipe: Recipe, lane: Lane) -> "PortableConstraint":
        return cls(start, ConstraintState(secrets.token_bytes(16), pickle.dumps(recipe), lane))

    def mask(self) -> TokenMask:
        return _advanced(self._start.fork(), self.state.token_ids).mask()

    def advance(self, token_id: int) -> None:
        self.state = self.state._replace(token_ids=(*self.state.token_ids, token_id))

    def fork(self) -> "PortableConstraint":
        return PortableConstraint(self._start, self.state)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.states: list[ConstraintState] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, PortableConstraint):
            return None
        self.states.append(value.state)
        return len(self.states) - 1


def pack(constraint: TokenConstraint) -> Packed:
    """Any part of it that `ConstraintBuilder` has made must be a `PortableConstraint`."""
    packer = _Packer(file := io.BytesIO())
    packer.dump(constraint)
    return Packed(file.getvalue(), packer.states)


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: Sequence[TokenConstraint]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, index: int) -> TokenConstraint:
        return self._parts[index]


class Rebuilder:
    """Keeps recent constraints for the choices or beams that share one. Safe in several threads."""

    def __init__(self, builder: Callable[[], ConstraintBuilder]) -> None:
        self._builder = builder
        self._starts = OrderedDict[bytes, TokenConstraint]()
        self._lock = threading.Lock()

    def unpack(self, packed: Packed) -> TokenConstraint:
        """With its next mask ready, which an engine asks for in its own thread."""
        parts = list(map(self._rebuild, packed.states))
        constraint: TokenConstraint = _Unpacker(packed.pickled, parts).load()
        constraint.mask()
        return constraint

    def _rebuild(self, state: ConstraintState) -> TokenConstraint:
        with self._lock:
            builder, start = self._builder(), self._starts.get(state.key)
        start = start or builder.build(*pickle.loads(state.recipe))
        assert start is not None
        with self._lock:
            self._starts[state.key] = start
            self._starts.move_to_end(state.key)
            if len(self._starts) > _MOST_KEPT:
                self._starts.popitem(last=False)
            constraint = start.fork()
        return _advanced(constraint, state.token_ids)


def _advanced(constraint: TokenConstraint, token_ids: Sequence[int]) -> TokenConstraint:
    for token_id in token_ids:
        constraint.advance(token_id)
    return constraint
