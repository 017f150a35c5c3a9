"""What an engine can be told besides requests. Each message goes to the scheduler of every replica,
and then to every worker."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Reset:
    """Drop every request and the prefix cache, from any state, even an interrupted step."""


@dataclass(frozen=True)
class ResetPrefixCache:
    """Forget every cached block. Running requests go on, but share none of theirs."""

    recompute_running: bool = False
    """Preempt them instead, so that nothing computed before is read again."""


Control: TypeAlias = Reset | ResetPrefixCache
