"""Times the candidate tiles of every launch that a model makes, and keeps the best right one."""

import contextlib
import itertools
import logging
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div
from tokenmill.backends.torch.cuda.tuning.case import Case, Results, Trial
from tokenmill.backends.torch.cuda.tuning.judge import Judge, same_bits, tensors
from tokenmill.backends.torch.cuda.tuning.poison import with_poisoned_memory
from tokenmill.backends.torch.cuda.tuning.store import Store
from tokenmill.backends.torch.cuda.tuning.tiles import attach, buckets, ragged, split_launch, stored
from tokenmill.backends.tuning import Choice, Tuning
from tokenmill.config.sections import StepLimits
from tokenmill.errors import KernelError

logger = logging.getLogger(__name__)

_LEAST_GAIN = 1.02
"""Less could be noise, so the default stays."""
_NUMBERS = 1 << 18
"""To compare bit for bit. Another order of a float32 sum changes few of its 16-bit roundings."""
_MOST_DRAWS = 64


class _Use(NamedTuple):
    """A case in which a launch occurs."""

    judge: Judge
    rows: int
    is_full: bool
    place: int
    """Among the op's cases."""


@dataclass
class _Launch:
    tiles: Sequence[str]
    uses: set[_Use] = field(default_factory=set)
    expected: dict[_Use, Results] = field(default_factory=dict)
    default_bits: dict[_Use, list[Tensor]] = field(default_factory=dict)


class _RejectedError(Exception):
    pass


class _NoTileError(KernelError):
    pass


class Tuner:
    """Launches are tuned one at a time, by the time of the whole ops in which they occur.

    Before a candidate is timed, the other launches of its ops are tuned beside it. So a choice
    between a library and a kernel compares the library with the kernel's best tile.
    """

    def __init__(self, gpu: Gpu, store: Store, limits: StepLimits, invariant: bool) -> None:
        self._gpu, self._store, self._limits, self._invariant = gpu, store, limits, invariant
        self._tiles: dict[str, str] = {}
        """Those that are chosen, and those on trial."""
        self._waiting: dict[str, _Launch] = {}
        self._choices: list[Choice] = []

    def run(self, judges: Sequence[Judge]) -> Tuning:
        """Each choice is saved as it is made."""
        self._store.add_tiles({})  # A file that cannot be used is an error before the work.
        for bucket in buckets(self._limits.max_rows):
            logger.info("Tuning steps of up to %d rows", bucket)
            self._tune_all([use for judge in judges for use in self._uses(judge, bucket)])
        return Tuning(self._gpu.name, str(self._store.path), self._choices)

    def _uses(self, judge: Judge, bucket: int) -> Iterator[_Use]:
        """A full step, and a ragged one as in the check."""
        most = judge.most_rows(self._limits)
        for rows, is_full in [(bucket, True), (ragged(bucket), False)] * (most > bucket // 2):
            first = _Use(judge, min(rows, most), is_full, 0)
            yield from (first._replace(place=i) for i, _ in enumerate(self._cases(first)))

    def _tune_all(self, uses: Iterable[_Use]) -> None:
        for name in [name for use in uses for name in self._untuned(use)]:
            if name not in self._tiles:
                self._tune(name, self._waiting.pop(name))

    def _untuned(self, use: _Use) -> list[str]:
        """The launches of a case that have a choice to make. They now wait for that."""
        names = []

        def note(name: str, tiles: Sequence[str]) -> int:
            if len(tiles) > 1 and name not in self._tiles:
                self._waiting.setdefault(name, _Launch(tiles)).uses.add(use)
                names.append(name)
            return stored(self._tiles)(name, tiles)

        attach(self._gpu.place, self._gpu.specs, note)
        with contextlib.suppress(_RejectedError):  # Other tiles may do better.
            self._launch(self._case(use))
        return names

    def _tune(self, name: str, launch: _Launch) -> None:
        seconds, rejected = {}, {}
        for tile in launch.tiles:
            self._tiles[name] = tile
            try:
                self._tune_all(launch.uses)
                attach(self._gpu.place, self._gpu.specs, stored(self._tiles))
                seconds[tile] = statistics.fmean(
                    self._try(launch, use, tile) for use in launch.uses
                )
            except (_RejectedError, _NoTileError) as error:
                rejected[tile] = f"{error!s:.300}"
                self._need_device(name, tile)
        del self._tiles[name]
        if not seconds:
            faults = "; ".join(f"with {tile}, {fault}" for tile, fault in rejected.items())
            raise _NoTileError(f"no tile of {name} works on {self._gpu.name}: {faults}")
        best, default = min(seconds, key=seconds.__getitem__), seconds.get(launch.tiles[0])
        if default is not None and default < _LEAST_GAIN * seconds[best]:
            best = launch.tiles[0]
        self._tiles[name] = best
        self._store.add_tiles({name: best})
        self._choices.append(Choice(*split_launch(name), best, seconds[best], default, rejected))

    def _try(self, launch: _Launch, use: _Use, tile: str) -> float:
        """The seconds that a case takes."""
        case = self._case(use)
        if use not in launch.expected:
            launch.expected[use] = case.reference()
        actual = self._launch(case)
        if fault := use.judge.fault(case, actual, launch.expected[use]):
            raise _RejectedError(fault)
        if self._invariant:
            draws = min(ceil_div(_NUMBERS, tensors(actual)[0].numel()), _MOST_DRAWS)
            more = (self._launch(self._case(use, seed)) for seed in range(1, draws))
            bits = [tensors(results)[0].clone() for results in itertools.chain([actual], more)]
            if tile == launch.tiles[0]:
                launch.default_bits[use] = bits
            elif use not in launch.default_bits or not same_bits(bits, launch.default_bits[use]):
                raise _RejectedError("it has other bits than the default")
        return self._gpu.time(case.launch)

    def _launch(self, case: Case) -> Results:
        try:
            results = with_poisoned_memory(case.launch)
            self._gpu.mark()()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton and CUDA have errors of many types.
            cause = " ".join(str(error).split())
            raise _RejectedError(f"{type(error).__name__}: {cause}") from error
        return results

    def _need_device(self, launch: str, tile: str) -> None:
        """After a fault on the device, every call repeats it."""
        try:
            self._gpu.mark()()
        except RuntimeError as error:
            raise KernelError(
                f"{launch} crashed {self._gpu.name} with {tile}: {error}. The choices before it "
                "are saved"
            ) from error

    def _case(self, use: _Use, seed: int = 0) -> Case:
        return next(itertools.islice(self._cases(use, seed), use.place, None))

    def _cases(self, use: _Use, seed: int = 0) -> Iterable[Case]:
        trial = Trial(use.rows, self._gpu.place, self._limits, use.is_full, seed)
        return use.judge.call.cases(trial)
