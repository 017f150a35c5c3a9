"""One step: apply the plan, run the batch, read the results."""

import time
from collections.abc import Callable, Sequence
from typing import Literal, assert_never

from tokenmill.backends.backend import Runner, ThreadPool
from tokenmill.backends.batch import (
    HIDDEN_STATES,
    Array,
    ForwardBatch,
    Input,
    Outputs,
    SamplingBatch,
)
from tokenmill.backends.programs import TEXT, launcher, pending_tokens, sampled
from tokenmill.config.sections import SpeechConfig
from tokenmill.connectors.interface import WorkerConnector
from tokenmill.messages.control import (
    Control,
    LimitThreads,
    Pause,
    Reset,
    ResetPrefixCache,
    SetWeightVersion,
    Sleep,
    UpdateWeights,
)
from tokenmill.messages.step import IntermediateTensors, SpanResult, StepPlan, StepResult
from tokenmill.messages.transfer import KVConnectorOutput, merge_outputs
from tokenmill.speculation.speculator import Speculator
from tokenmill.worker.batch import BatchBuilder
from tokenmill.worker.cross_cache import CrossCache
from tokenmill.worker.draft_head import HeadProposer
from tokenmill.worker.live import LiveWorker
from tokenmill.worker.media import MediaEmbeddings
from tokenmill.worker.results import Placed, read_pooled, read_sampled, read_token_vectors
from tokenmill.worker.table import RequestTable

Yield = Literal["tokens", "vectors", "token_vectors", "hidden"]
"""What a worker's share of the model ends in."""

_IDLE_WAIT = 0.005
"""Seconds that a step without spans waits for a transfer."""


class Worker:
    def __init__(
        self,
        runner: Runner,
        table: RequestTable,
        inputs: Sequence[Input] = (),
        yields: Yield = "tokens",
        *,
        overlaps: bool = False,
        speculator: Speculator | None = None,
        draft_head: HeadProposer | None = None,
        connector: WorkerConnector | None = None,
        thread_pools: Sequence[ThreadPool] = (),
        media: MediaEmbeddings | None = None,
        live: LiveWorker | None = None,
        speech: SpeechConfig | None = None,
    ) -> None:
        self._runner = runner
        self._launch_program = launcher(runner)
        self._table = table
        self._inputs = inputs
        self._yields = yields
        self._overlaps = overlaps
        self._speculator = speculator
        self._draft_head = draft_head
        self._connector = connector
        self._thread_pools = thread_pools
        self._media = media
        self._live = live
        self._cross = speech and media and CrossCache(self._launch_program, table, media, speech)
        self._latest_run: Callable[[], Outputs] | None = None

    def begin(
        self, plan: StepPlan, incoming: IntermediateTensors | None = None
    ) -> Callable[[], StepResult | IntermediateTensors]:
        """Start a step. Call the results in order, each once. A last stage gives `StepResult`."""
        self._apply(plan)
        outcome = self._launch(plan, incoming)
        connector, earlier = self._connector, incoming.kv_connector_output if incoming else None
        if connector is None:
            return lambda: outcome(earlier)
        connector.start(self._live.salted(plan.transfers) if self._live else plan.transfers)
        is_idle = not (plan.spans or plan.releases)
        return lambda: outcome(merge_outputs(earlier, connector.poll(_IDLE_WAIT * is_idle)))

    def execute(self, plan: StepPlan) -> StepResult:
        """A whole step of a whole model."""
        result = self.begin(plan)()
        assert isinstance(result, StepResult)
        return result

    def control(self, message: Control) -> None:
        """No step is unread, unless the message is `Reset`."""
        match message:
            case Reset():
                self._table.clear()
                for collaborator in (self._speculator, self._connector, self._media):
                    if collaborator:
                        collaborator.reset()
            case ResetPrefixCache():
                if self._media:  # Only the scheduler knows which blocks are cached.
                    self._media.reset()
            case LimitThreads(most):
                for pool in self._thread_pools:
                    pool.limit_threads(most)
            case UpdateWeights():
                assert self._live is not None
                self._live.update(message)
            case Sleep():
                assert self._live is not None
                self._live.sleep(message)
            case Pause() | SetWeightVersion():
                pass
            case _:
                assert_never(message)

    def close(self) -> None:
        self._latest_run, self._thread_pools, self._live = None, (), None
        for part in (self._speculator, self._connector, self._media, self._runner):
            if part:
                part.close()

    def _apply(self, plan: StepPlan) -> None:
        if self._media:
            self._media.follow(plan)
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
        placed, batch, sampling = self._build(plan)
        if self._cross:
            self._cross.fill(plan.spans)
            if not len(batch.token_ids):
                return lambda report: StepResult((SpanResult((), (), ()),) * len(placed), report)
        elif self._media:
            batch = ForwardBatch(**batch.arrays, **self._media.inputs_for(placed))
        if incoming:  # The outputs of the stage before are this one's inputs of the same names.
            batch = ForwardBatch(**batch.arrays, **incoming.tensors)
        if self._yields != "tokens":
            tensors = self._launch_program(TEXT, batch)().tensors
            if self._yields == "hidden":
                return lambda report: IntermediateTensors(tensors, report)
            read = read_pooled if self._yields == "vectors" else read_token_vectors
            pooled = tuple(read(placed, tensors[HIDDEN_STATES]))
            return lambda report: StepResult(pooled, report)
        self._latest_run = run = self._launch_program(TEXT, batch, sampling)
        if self._draft_head:  # Before a connector saves the blocks, which hold its cache too.
            self._draft_head.extend(batch, placed, run)

        def outcome(report: KVConnectorOutput | None) -> StepResult:
            results = read_sampled(placed, sampled(run()), plan.masks or {})
            if self._speculator:
                results = self._speculator.add_drafts(plan, results, time.perf_counter() - started)
            return StepResult(tuple(results), report)

        return outcome

    def _build(self, plan: StepPlan) -> tuple[list[Placed], ForwardBatch[Array], SamplingBatch]:
        builder, masks = BatchBuilder(self._inputs, self._pending_token), plan.masks or {}
        placed = []
        for span in plan.spans:
            entry = self._table.update(span)
            text = self._cross.text_of(span) if self._cross else span
            rows = builder.add(entry, text, masks.get(span.request_id)) if text else range(0)
            placed.append(Placed(entry.request, span, rows))
        return placed, *builder.build(self._table.block_tables)

    def _pending_token(self, row: int) -> int:
        assert self._latest_run is not None
        return pending_tokens(self._latest_run, self._overlaps)(row)
