"""A server of one model, which is loaded before the port opens and ends with the server."""

import asyncio
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext

from tokenmill.frontend.async_llm import AsyncLLM
from tokenmill.server.apis.common.listing import ListedModel, ModelFacts, Models, ModelState
from tokenmill.server.apis.common.served import ServedModel, serve_model
from tokenmill.server.options import ServerOptions
from tokenmill.server.telemetry.metrics import Metrics
from tokenmill.server.telemetry.status import StatusLine

LAST_STEP_SECONDS = 5
"""How long a model that is being freed may take to end its step."""


class _Resident(ListedModel):
    def __init__(self, served: ServedModel) -> None:
        super().__init__(served.llm.args, served.options, pinned=True)
        self.adapters, self.facts = served.adapters, ModelFacts.of_loaded(served.llm)
        self.metrics = Metrics(served.llm, self.names[0])
        self.is_on_cpu = served.llm.config.is_on_cpu
        self._served = served

    @property
    def state(self) -> ModelState:
        return "failed" if self._served.llm.errored else "loaded"

    def hold(self, idle_timeout: float | None = None) -> AbstractAsyncContextManager[ServedModel]:
        return nullcontext(self._served)

    def unload(self) -> None:
        """It is pinned."""


class SingleModel(Models):
    def __init__(self, llm: AsyncLLM, options: ServerOptions) -> None:
        """Reads the adapters, so call it outside of an event loop."""
        model = _Resident(serve_model(llm, options))
        super().__init__([model], model)
        self._llm = llm
        self._status = StatusLine(llm.stats)
        llm.observe(self._status.observe)

    @property
    def num_unfinished(self) -> int:
        return self._llm.num_unfinished

    async def check_health(self, name: str | None) -> None:
        await self._llm.check_health()

    @property
    def errored(self) -> bool:
        return self._llm.errored

    def status_lines(self) -> Iterable[str]:
        return filter(None, [self._status.take()])

    async def stop(self) -> None:
        self._llm.step_timeout = min(self._llm.step_timeout, LAST_STEP_SECONDS)
        await asyncio.to_thread(self._llm.shutdown)
