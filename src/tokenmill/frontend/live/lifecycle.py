"""Whether an engine may run: its pauses, its sleep, and the weights that it lacks."""

import contextlib
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal, get_args

from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.choices import MemoryPart
from tokenmill.config.sections import EngineConfig
from tokenmill.errors import CheckpointError, ConfigError, EnginePausedError, InvalidRequestError
from tokenmill.messages.control import (
    Control,
    Pause,
    ResetPrefixCache,
    SetWeightVersion,
    Sleep,
    UnfitWeightsError,
    UnsupportedError,
)
from tokenmill.messages.request import FIRST_WEIGHT_VERSION

if TYPE_CHECKING:
    from tokenmill.frontend.live.updates import UpdateChecker, Weights

PauseMode = Literal["abort", "wait", "keep"]
"""What becomes of unfinished requests. `keep` also queues new ones, which the others refuse."""
WakeTag = Literal["weights", "kv_cache", "scheduling"]

_PARTS = frozenset[MemoryPart](get_args(MemoryPart))


class Lifecycle:
    """Its verbs block, and take turns. The engine steps only while nothing here holds it.

    A verb notes what it may spoil before it tells the engine, and takes the note back afterwards,
    so an interrupt at any point leaves an engine that refuses to run rather than a wrong one.
    """

    def __init__(
        self,
        args: EngineArgs,
        checkpoint: Checkpoint,
        config: EngineConfig,
        lock: AbstractContextManager[object],
        control: Callable[[Control], None],
        end_requests: Callable[[Literal["abort", "wait"]], None] = lambda mode: None,
    ) -> None:
        """`lock` is reentrant. `end_requests` returns once no request is unfinished."""
        self._model = args, checkpoint, config
        self._lock, self._control, self._end_requests = lock, control, end_requests
        self._checker: UpdateChecker | None = None
        self.version = FIRST_WEIGHT_VERSION
        self.identity = checkpoint.identity
        """It changes whenever the weights may have."""
        self._num_updates = 0
        self._contents: Mapping[str, bytes] = {}
        self._pause: PauseMode | None = None
        self._is_sleeping = False
        """Whether `wake_up` ends the pause."""
        self._memory = Sleep(frozenset(), keeps_weights=True)
        self._missing = frozenset[str]()
        """The keys of the tensors that have been discarded, or partly overwritten."""
        self._left_missing = self._missing
        """As of the latest verb that has ended. Requests wait for an update that is under way."""
        self._is_in_series = False
        self._engine_is_paused = False

    @property
    def is_paused(self) -> bool:
        return self._pause is not None

    @property
    def is_sleeping(self) -> bool:
        return self._is_sleeping or bool(self._memory.parts)

    def check_admits(self) -> None:
        """Raise `EnginePausedError` unless a new request may run or wait. Any thread may ask."""
        if self._memory.parts and self._pause != "keep":
            raise EnginePausedError(f"the engine is asleep; {self._way_to_wake()}")
        if (missing := self._left_missing) and not self._is_in_series:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise EnginePausedError(
                f"the engine lacks weights since sleep level 2 or a failed update: "
                f"{min(missing)!r}{more}; send them with update_weights"
            )
        if self._pause in ("abort", "wait"):
            raise EnginePausedError("the engine is paused; resume it first")

    def check_runs(self) -> None:
        """The same for a caller that holds the lock, and so cannot wait."""
        self._left_missing = self._missing
        self.check_admits()
        if self.is_sleeping:
            raise EnginePausedError(f"the engine is asleep; {self._way_to_wake()}")
        if self._is_in_series:
            raise EnginePausedError("an update has been started; call finish_weight_update first")
        if self._pause:
            raise EnginePausedError("the engine is paused; resume it first")
        self._hold(False)

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        _check_choice("mode", mode, get_args(PauseMode))
        with self._changing():
            self._pause = mode
            if mode == "abort" or (mode == "wait" and not self._engine_is_paused):
                self._end_requests(mode)
            self._hold(True)
            if clear_cache:
                self._control(ResetPrefixCache(recompute_running=True))

    def resume(self) -> None:
        with self._changing():
            self._pause, self._is_sleeping = None, False

    def sleep(self, level: int, mode: PauseMode) -> None:
        _check_choice("level", level, (0, 1, 2))
        _check_choice("mode", mode, get_args(PauseMode))
        if level:
            self._check_sleep_mode()
        with self._changing(), self._undone_if_unsupported():
            self._is_sleeping |= not self.is_paused  # An earlier pause outlasts the sleep.
            self.pause(mode, clear_cache=False)
            if level == 2:
                self._missing = self._updates().layout.needed
            if level:
                self._release(_PARTS, keeps_weights=level == 1)
            else:
                self._pause, self._is_sleeping = "keep", True

    def release_kv_cache(self) -> None:
        self._check_sleep_mode()
        with self._changing(), self._undone_if_unsupported():
            if not self.is_paused:
                raise InvalidRequestError("pause the engine before releasing its KV cache")
            self._release(frozenset(["kv_cache"]), keeps_weights=True)

    def wake_up(self, tags: Sequence[WakeTag] | None) -> bool:
        if isinstance(tags, str):
            raise InvalidRequestError(f"tags must be a list, such as [{tags!r}]", "tags")
        for tag in tags or ():
            _check_choice("tags", tag, get_args(WakeTag))
        with self._changing():
            self._restore(_PARTS.intersection(_PARTS if tags is None else tags))
            if self._is_sleeping and not self._memory.parts:
                self._pause, self._is_sleeping = None, False
            return not self.is_sleeping

    def update(self, weights: "Weights", revision: str | None, version: str | None) -> None:
        _check_version(version)
        with self._changing():
            update = self._updates().check(weights, revision, self._contents)
            self._restore(frozenset(["weights"]))
            self._hold(True)
            with self._undone_if_unsupported():
                self._missing |= update.keys
                try:
                    self._control(update.message)
                except UnfitWeightsError:
                    raise
                except CheckpointError as error:
                    raise CheckpointError(
                        f"{error}. The update was under way, so the engine runs no request until "
                        "all of its tensors have been sent again"
                    ) from error
                self.identity, self._contents = update.message.identity, update.contents
                if version is not None or not self._is_in_series:
                    self._count_update(version)
                self._missing -= update.keys

    def start_series(self) -> None:
        with self._changing():
            self._is_in_series = True

    def finish_series(self, version: str | None) -> None:
        _check_version(version)
        with self._changing():
            if not self._is_in_series:
                raise InvalidRequestError("no update has been started with start_weight_update")
            self._count_update(version)
            self._is_in_series = False

    def set_version(self, version: str) -> None:
        _check_version(version, is_optional=False)
        with self._lock:
            self._control(SetWeightVersion(version))
            self.version = version

    def _count_update(self, version: str | None) -> None:
        self._num_updates += 1
        self.set_version(str(self._num_updates) if version is None else version)

    def _updates(self) -> "UpdateChecker":
        from tokenmill.frontend.live.updates import UpdateChecker

        self._checker = self._checker or UpdateChecker(*self._model)
        return self._checker

    def _check_sleep_mode(self) -> None:
        if not self._model[0].enable_sleep_mode:
            raise ConfigError("giving memory back needs enable_sleep_mode (--enable-sleep-mode)")

    def _way_to_wake(self) -> str:
        return "call wake_up" + (", and then update_weights" if self._missing else "")

    def _release(self, parts: frozenset[MemoryPart], *, keeps_weights: bool) -> None:
        before = self._memory
        keeps_weights &= before.keeps_weights or "weights" not in before.parts
        self._memory = Sleep(before.parts | parts, keeps_weights)
        self._control(self._memory)

    def _restore(self, parts: frozenset[MemoryPart]) -> None:
        if parts & self._memory.parts:
            rest = Sleep(self._memory.parts - parts, self._memory.keeps_weights)
            self._control(rest)
            self._memory = rest

    def _hold(self, is_paused: bool) -> None:
        if is_paused or self._engine_is_paused:
            self._engine_is_paused = True
            self._control(Pause(is_paused))
            self._engine_is_paused = is_paused

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._left_missing = self._missing
                holds = self._pause, self._memory.parts, self._missing, self._is_in_series
                self._hold(any(holds))

    @contextlib.contextmanager
    def _undone_if_unsupported(self) -> Iterator[None]:
        """A worker raises these two errors before it changes anything."""
        before = self._memory, self._missing, self._pause, self._is_sleeping
        try:
            yield
        except (UnsupportedError, UnfitWeightsError):
            self._memory, self._missing, self._pause, self._is_sleeping = before
            raise


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InvalidRequestError(
            f"{name} must be one of {listed}, got {reprlib.repr(value)}", name
        )


def _check_version(version: object, *, is_optional: bool = True) -> None:
    if not isinstance(version, str) and not (is_optional and version is None):
        raise InvalidRequestError(
            f"a weight version must be a string, got {reprlib.repr(version)}", "weight_version"
        )
