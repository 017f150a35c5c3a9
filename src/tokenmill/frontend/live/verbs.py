"""The methods of `LLM` for a trainer, under vLLM's names. Public."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill.frontend.live.lifecycle import Lifecycle, PauseMode, WakeTag

if TYPE_CHECKING:
    from tokenmill.frontend.live.updates import Weights


class LiveVerbs:
    """A call of `generate` raises `EnginePausedError` where one of `AsyncLLM` would wait."""

    _lifecycle: Lifecycle

    def update_weights(
        self, weights: "Weights", *, revision: str | None = None, weight_version: str | None = None
    ) -> None:
        """Replace some or all weights in place. Outputs then equal those of a fresh start on them.

        `weights` are (name, tensor) pairs or a mapping, in Transformers' names, from NumPy or
        PyTorch; a safetensors file of such tensors; or a checkpoint's path or name. The tensors
        may change once this returns. `weight_version` labels later outputs, and by default counts
        the updates.

        A wrong name, shape or format raises `CheckpointError`, and changes nothing. If the update
        fails once under way, requests raise `EnginePausedError` until its tensors have come again.
        """
        self._lifecycle.update(weights, revision, weight_version)

    def start_weight_update(self) -> None:
        """Make the updates until `finish_weight_update` one: no request runs between them."""
        self._lifecycle.start_series()

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._lifecycle.finish_series(weight_version)

    def update_weight_version(self, new_version: str) -> None:
        """Give the current weights another label."""
        self._lifecycle.set_version(new_version)

    def get_weight_version(self) -> str:
        return self._lifecycle.version

    def sleep(
        self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> None:
        """Pause, and give memory back until `wake_up`. Levels 1 and 2 need `enable_sleep_mode`.

        Level 0 only pauses. Level 1 discards the caches, and moves the weights off an accelerator.
        Level 2 discards the weights too, and `update_weights` must bring all of them back.
        `reset_connector` has no effect, since a connector's entries are named by their weights.
        """
        self._lifecycle.sleep(level, mode)

    def release_kv_cache_memory(self, reset_connector: bool = True) -> None:
        """While paused: give back only the caches, until `wake_up`."""
        self._lifecycle.release_kv_cache()

    def wake_up(self, tags: Sequence[WakeTag] | None = None) -> bool:
        """Take back the memory that `tags` name, or all. Returns whether the engine is awake."""
        return self._lifecycle.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._lifecycle.is_sleeping

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Run no step until `resume_generation`. `clear_cache` forgets every cached prefix."""
        self._lifecycle.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self._lifecycle.resume()

    def is_paused(self) -> bool:
        return self._lifecycle.is_paused
