"""The methods of `AsyncLLM` for a trainer, under vLLM's names. Public."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill.frontend.live.lifecycle import Lifecycle, PauseMode, WakeTag

if TYPE_CHECKING:
    from tokenmill.frontend.live.updates import Weights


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
