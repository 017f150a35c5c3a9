"""The periodic line in the log that says how busy the engine is."""

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from tokenmill.frontend.runtime.observation import Activity
from tokenmill.messages.request import EngineStats
from tokenmill.server.telemetry.metrics import cache_usage


class _Reading(NamedTuple):
    time: float
    generated_tokens: int
    stats: EngineStats


class StatusLine:
    """`observe` runs on the engine's thread, and is the only writer of the total."""

    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats = stats
        self._generated_tokens = 0
        self._last = self._read()

    def observe(self, activity: Activity) -> None:
        self._generated_tokens += activity.generated_tokens

    def take(self) -> str | None:
        """What has happened since the last call, or None if the engine has been idle."""
        then, now = self._last, self._read()
        self._last, old, new = now, then.stats, now.stats
        prompt = new.num_computed_prompt_tokens - old.num_computed_prompt_tokens
        generated = now.generated_tokens - then.generated_tokens
        if not (prompt or generated or new.num_running or new.num_waiting):
            return None
        seconds = now.time - then.time
        parts = [
            f"{prompt / seconds:.1f} prompt and {generated / seconds:.1f} generated tokens/s",
            f"{new.num_running} running, {new.num_waiting} waiting",
            f"KV cache {cache_usage(new):.1%} used",
        ]
        if queries := new.prefix_cache_queries - old.prefix_cache_queries:
            hits = new.prefix_cache_hits - old.prefix_cache_hits
            parts.append(f"{hits / queries:.1%} prefix hits")
        if preemptions := new.num_preemptions - old.num_preemptions:
            parts.append(f"{preemptions} preempted")
        if drafted := new.num_draft_tokens - old.num_draft_tokens:
            accepted = new.num_accepted_tokens - old.num_accepted_tokens
            parts.append(f"{drafted} tokens drafted, {accepted} accepted")
        return "; ".join(parts)

    def _read(self) -> _Reading:
        return _Reading(monotonic(), self._generated_tokens, self._stats())
