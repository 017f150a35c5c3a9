"""A server's several models, under one memory budget and on one set of cores."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.server.apis.common.listing import Models, ModelState, Trace
from tokenmill.server.apis.common.served import check_serving
from tokenmill.server.http.errors import ApiError
from tokenmill.server.options import ServerOptions
from tokenmill.server.pool.entry import PoolEntry
from tokenmill.server.pool.lease import MemoryBudget, share_cores
from tokenmill.server.pool.model import PooledModel, Running, Stay
from tokenmill.worker.memory import in_words

logger = logging.getLogger(__name__)

_BUDGET_SHARE = 0.8
"""Of the memory that is available at start-up. The server's own process needs some too."""
_FACTS_SECONDS = 2
"""How long the port waits for the models' configs, which may have to be downloaded."""


class ModelPool(Models):
    def __init__(
        self, entries: Sequence[PoolEntry], options: ServerOptions, trace: Trace | None = None
    ) -> None:
        """Checks the options, and loads nothing."""
        machine = Machine()
        self._cores = machine.num_threads()
        self._budget = MemoryBudget(
            options.memory_budget_bytes or int(_BUDGET_SHARE * machine.available_memory())
        )
        self._models = [PooledModel(e, self._budget, self._share_cores, trace) for e in entries]
        _check(self._models, options)
        pairs = zip(self._models, entries, strict=True)
        default = next((model for model, e in pairs if e.is_default or len(entries) == 1), None)
        super().__init__(self._models, default)

    async def start(self) -> None:
        logger.info("The models share %s of memory", in_words(self._budget.total))
        self._reading = asyncio.gather(*(m.read_facts() for m in self._models if not m.pinned))
        for model in self._models:
            if model.pinned:
                with suppress(EngineStoppedError):  # It is logged, and a request tries again.
                    async with model.hold():
                        pass
        await asyncio.wait([self._reading], timeout=_FACTS_SECONDS)

    def tick(self) -> None:
        for model in self._models:
            model.review()
        self._share_cores()

    async def stop(self) -> None:
        lives = [life for model in self._models for life in model.stays.values()]
        for model in self._models:
            model.close()
        await asyncio.gather(*lives, return_exceptions=True)

    @property
    def num_unfinished(self) -> int:
        """A request that waits for its model counts as one."""
        stays = (stay for model in self._models for stay in model.stays)
        return sum(s.running.llm.num_unfinished if s.running else s.holds for s in stays)

    async def check_health(self, name: str | None) -> dict[str, ModelState]:
        """It needs no key, so it tells neither causes nor the names of adapters."""
        models = [model for model in self._models if not name or name in model.names]
        if not models:
            raise ApiError(404, "This server has no such model", "model", "model_not_found")
        if name and models[0].state == "failed":
            raise EngineStoppedError(f"The model {name!r} has failed; /v1/models has the cause")
        return {model.names[0]: model.state for model in models}

    def status_lines(self) -> Iterator[str]:
        for model, _, running in self._running():
            if line := running.status.take():
                yield f"{model.names[0]}: {line}"

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        text, label = "The memory for all models together.", ["model_name"]
        yield GaugeMetricFamily("tokenmill:memory_budget_bytes", text, self._budget.total)
        text = "1 for the state that a model is in."
        states = GaugeMetricFamily("tokenmill:model_state", text, labels=[*label, "state"])
        memory = GaugeMetricFamily("tokenmill:model_memory_bytes", "Of the budget.", labels=label)
        loads = CounterMetricFamily("tokenmill:model_loads", "Loads that succeeded.", labels=label)
        text = "Loads that failed, and crashes."
        failures = CounterMetricFamily("tokenmill:model_failures", text, labels=label)
        for model in self._models:
            name = model.names[0]
            for state in get_args(ModelState):
                states.add_metric([name, state], state == model.state)
            memory.add_metric([name], model.memory_bytes)
            loads.add_metric([name], model.num_loads)
            failures.add_metric([name], model.num_failures)
        yield from (states, memory, loads, failures)

    def _running(self) -> Iterator[tuple[PooledModel, Stay, Running]]:
        for model in self._models:
            yield from ((model, stay, stay.running) for stay in model.stays if stay.running)

    def _share_cores(self) -> None:
        """Each model has a thread for every core. Those that are busy park all but their share."""
        busy = [
            running
            for model, stay, running in self._running()
            if stay.holds and model.is_on_cpu and not running.llm.is_halted
        ]
        wanted = [
            r.needs.num_workers * threads if (threads := r.llm.args.num_threads) else self._cores
            for r in busy
        ]
        shares = share_cores(self._cores, wanted) if len(busy) > 1 else wanted
        for running, share, most in zip(busy, shares, wanted, strict=True):
            if share != (running.num_cores or most):
                running.num_cores = share
                running.llm.limit_threads(max(1, share // running.needs.num_workers))


def _check(models: Sequence[PooledModel], options: ServerOptions) -> None:
    names = Counter(name for model in models for name in (*set(model.names), *model.adapters))
    for name in (name for name, count in names.items() if count > 1):
        raise ConfigError(
            f"two models or adapters have the name {name!r}; give each its own served_model_name"
        )
    for model in models:
        try:
            check_serving(model.args, replace(model.options, allow_runtime_lora_updating=False))
        except ConfigError as error:
            raise ConfigError(f"{model.names[0]}: {error}") from None
    if options.allow_runtime_lora_updating and not any(m.args.enable_lora for m in models):
        raise ConfigError("--allow-runtime-lora-updating needs a model with enable_lora")
