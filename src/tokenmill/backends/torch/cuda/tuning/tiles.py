"""How a launcher gets its tile: the one that `tokenmill tune` chose, or else its default.

The choices hang on a tensor's device, which is all that a launcher inside a custom op can see.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from tokenmill.backends.torch.cuda.gpu import Specs, read_specs
from tokenmill.backends.torch.cuda.kernels.grid import power_of_two

_Shape = TypeVar("_Shape", bound=Hashable)
_Tile = TypeVar("_Tile")

Chooser = Callable[[str, Sequence[str]], int]
"""Given the name of a launch and those of its candidates, the index of the one to use."""


class _Device(NamedTuple):
    specs: Specs
    chooser: Chooser


_devices: dict[torch.device, _Device] = {}
_forgetters: list[Callable[[], None]] = []


class Tiles(Generic[_Shape, _Tile]):
    """The candidates of one launcher.

    `candidates(shape, rows, invariant, specs)` lists a few, with the default first. It gets `rows`
    rounded up to a power of two, and its tiles must serve every count that rounds to it. Shapes
    and tiles are stored by their `repr`, so they are tuples of numbers, strings and dtypes.
    """

    def __init__(
        self, name: str, candidates: Callable[[_Shape, int, bool, Specs], Sequence[_Tile]]
    ) -> None:
        self.name = name
        self.candidates = candidates
        self._chosen: dict[tuple[torch.device, _Shape, int, bool], _Tile] = {}
        _forgetters.append(self._chosen.clear)

    def choose(self, place: torch.device, shape: _Shape, rows: int, invariant: bool) -> _Tile:
        key = place, shape, (rows - 1).bit_length(), invariant
        try:
            return self._chosen[key]
        except KeyError:
            pass
        (specs, chooser), rows = _device(place), power_of_two(rows)
        tiles = self.candidates(shape, rows, invariant, specs)
        launch = f"{self.name} {shape!r}, {rows} rows{', deterministic' if invariant else ''}"
        tile = self._chosen[key] = tiles[chooser(launch, [repr(tile) for tile in tiles])]
        return tile


def specs_of(place: torch.device) -> Specs:
    return _device(place).specs


def stored(choices: Mapping[str, str]) -> Chooser:
    """Takes a launch's entry in `choices` if that is one of its candidates, or else the default."""
    return lambda launch, tiles: tiles.index(tile) if (tile := choices.get(launch)) in tiles else 0


def buckets(most_rows: int) -> list[int]:
    """The largest first."""
    return [1 << power for power in reversed(range((most_rows - 1).bit_length() + 1))]


def ragged(bucket: int) -> int:
    """A count of rows in a bucket that leaves the last tile short."""
    return bucket - (bucket > 2)


def split_launch(launch: str) -> tuple[str, int]:
    """A launch's name as its kernel with the shape, and its bucket of rows."""
    kernel, _, rows = launch.rpartition(" rows")[0].rpartition(", ")
    return kernel, int(rows)


def attach(place: torch.device, specs: Specs, chooser: Chooser | None = None) -> None:
    """From now on, `chooser` is asked once about each launch. Without one, defaults are used."""
    _devices[place] = _Device(specs, chooser or stored({}))
    for forget in _forgetters:
        forget()


def _device(place: torch.device) -> _Device:
    if place not in _devices:
        _devices[place] = _Device(read_specs(place), stored({}))
    return _devices[place]
