"""The methods of `LLM` and `AsyncLLM` for a trainer, under vLLM's names. Public."""

import asyncio
import contextlib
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


class AsyncLiveVerbs:
    """As `LiveVerbs`, off the event loop. One that is cancelled may still run to its end."""

    _lifecycle: Lifecycle

    async def update_weights(
        self, weights: "Weights", *, revision: str | None = None, weight_version: str | None = None
    ) -> None:
        """Running requests wait, and go on from their latest token as if it were a prompt's.

        A cancellation waits for the update to end, since the tensors are read until then.
        """
        update = asyncio.get_running_loop().run_in_executor(
            None, self._lifecycle.update, weights, revision, weight_version
        )
        try:
            await asyncio.shield(update)
        except asyncio.CancelledError:
            while not update.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([update])
            raise

    async def start_weight_update(self) -> None:
        await asyncio.to_thread(self._lifecycle.start_series)

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await asyncio.to_thread(self._lifecycle.finish_series, weight_version)

    async def update_weight_version(self, new_version: str) -> None:
        await asyncio.to_thread(self._lifecycle.set_version, new_version)

    async def get_weight_version(self) -> str:
        return self._lifecycle.version

    async def sleep(
        self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True
    ) -> None:
        """`mode` is that of `pause_generation`."""
        await asyncio.to_thread(self._lifecycle.sleep, level, mode)

    async def release_kv_cache_memory(self, reset_connector: bool = True) -> None:
        await asyncio.to_thread(self._lifecycle.release_kv_cache)

    async def wake_up(self, tags: Sequence[WakeTag] | None = None) -> bool:
        return await asyncio.to_thread(self._lifecycle.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._lifecycle.is_sleeping

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """`abort` ends the unfinished requests and `wait` lets them finish; new ones then raise
        `EnginePausedError`. `keep` holds the unfinished ones where they are, and queues new ones.
        """
        await asyncio.to_thread(self._lifecycle.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._lifecycle.resume)

    async def is_paused(self) -> bool:
        return self._lifecycle.is_paused
