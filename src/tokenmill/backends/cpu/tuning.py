"""Choices that suit one CPU, and change no bit."""

import os
from typing import NamedTuple

from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError

_ZEN_3, _ZEN_5 = 0x19, 0x1A


class Planes(NamedTuple):
    """In how many streams of memory a thread reads a matrix."""

    wide: int
    narrow: int
    """For codes of fewer than 8 bits."""


def count_planes(machine: Machine | None = None) -> Planes:
    """docs/kernels.md has the measurements behind these numbers."""
    if asked := os.environ.get("TOKENMILL_CPU_PLANES", "").strip():
        if asked not in ("1", "2", "4", "8"):
            raise ConfigError(f"TOKENMILL_CPU_PLANES must be 1, 2, 4 or 8, got {asked!r}")
        return Planes(int(asked), int(asked))
    vendor, family = (machine or Machine()).cpu_family()
    if vendor != "AuthenticAMD" or family < _ZEN_3:
        return Planes(8, 8)
    return Planes(8, 4) if family < _ZEN_5 else Planes(1, 1)
