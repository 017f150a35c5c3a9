"""One step: apply the plan, run the batch, read the results."""

import time
from collections.abc import Callable
from typing import Literal

from tokenmill.backends.backend import Runner
from tokenmill.backends.batch import Drawn, Draws, ForwardBatch, Ints
from tokenmill.connectors.interface import WorkerConnector
from tokenmill.messages.step import IntermediateTensors, StepPlan, StepResult
from tokenmill.messages.transfer import KVConnectorOutput, merge_outputs
from tokenmill.speculation.speculator import Speculator
from tokenmill.worker.batch import BatchBuilder
from tokenmill.worker.results import Placed, read_drawn, read_pooled
from tokenmill.worker.table import RequestTable

Yield = Literal["tokens", "vectors", "hidden"]
"""What a worker's share of the model ends in."""

_HIDDEN = "hidden_states"
_IDLE_WAIT = 0.005
"""Seconds that a step without spans waits for a transfer."""


class Worker:
    def __init__(
        self,
        runner: Runner,
        table: RequestTable,
        yields: Yield = "tokens",
        *,
        overlaps: bool = False,
        speculator: Speculator | None = None,
        connector: WorkerConnector | None = None,
    ) -> None:
        self._runner = runner
        self._table = table
        self._yields = yields
        self._overlaps = overlaps
        self._speculator = speculator
        self._connector = connector
        self._latest_run: Callable[[], Drawn] | None = None

    def begin(
        self, plan: StepPlan, incoming: IntermediateTensors | None = None
    ) -> Callable[[], StepResult | IntermediateTensors]:
        """Start a step. Call the results in order, each once. A last stage gives `StepResult`."""
        self._apply(plan)
        outcome = self._launch(plan, incoming)
        connector, earlier = self._connector, incoming.kv_connector_output if incoming else None
        if connector is None:
            return lambda: outcome(earlier)
        connector.start(plan.transfers)
        is_idle = not (plan.spans or plan.releases)
        return lambda: outcome(merge_outputs(earlier, connector.poll(_IDLE_WAIT * is_idle)))

    def execute(self, plan: StepPlan) -> StepResult:
        """A whole step of a whole model."""
        result = self.begin(plan)()
        assert isinstance(result, StepResult)
        return result

    def reset(self) -> None:
        self._table.clear()
        for collaborator in (self._speculator, self._connector):
            if collaborator:
                collaborator.reset()

    def close(self) -> None:
        self._latest_run = None
        for part in (self._speculator, self._connector, self._runner):
            if part:
                part.close()

    def _apply(self, plan: StepPlan) -> None:
        for request_id in plan.releases:
            self._table.release(request_id)
        for slot, adapter in plan.adapters:
            self._runner.load_adapter(slot, adapter)
        for admission in plan.admissions:
            self._table.admit(admission)
        for source, target in plan.copies:
            self._runner.copy_block(source, target)

    def _launch(
        self, plan: StepPlan, incoming: IntermediateTensors | None
    ) -> Callable[[KVConnectorOutput | None], StepResult | IntermediateTensors]:
        if self._speculator:
            self._speculator.follow(plan)
        if not plan.spans:
            if self._yields == "hidden":
                return lambda report: IntermediateTensors({}, report)
            return lambda report: StepResult((), report)

        started = time.perf_counter()
        placed, batch, draws = self._build(plan)
        hidden = incoming[_HIDDEN] if incoming else None
        if self._yields != "tokens":
            rows = self._runner.forward(batch, hidden)
            if self._yields == "hidden":
                return lambda report: IntermediateTensors({_HIDDEN: rows}, report)
            return lambda report: StepResult(tuple(read_pooled(placed, rows)), report)
        self._latest_run = run = self._runner.run(batch, draws, hidden)

        def outcome(report: KVConnectorOutput | None) -> StepResult:
            results = read_drawn(placed, run())
            if self._speculator:
                results = self._speculator.add_drafts(plan, results, time.perf_counter() - started)
            return StepResult(tuple(results), report)

        return outcome

    def _build(self, plan: StepPlan) -> tuple[list[Placed], ForwardBatch[Ints], Draws]:
        builder, masks = BatchBuilder(self._pending_token), plan.masks or {}
        placed = []
        for span in plan.spans:
            entry = self._table.update(span)
            rows = builder.add(entry, span, masks.get(span.request_id))
            placed.append(Placed(entry.request, span, rows))
        return placed, *builder.build(self._table.block_tables)

    def _pending_token(self, row: int) -> int:
        assert self._latest_run is not None
        return ~row if self._overlaps else int(self._latest_run().token_ids[row])
