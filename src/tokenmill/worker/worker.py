"""One step: apply the plan, run the batch, read the results."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, assert_never

from tokenmill.backends.backend import Runner, ThreadPool
from tokenmill.backends.batch import (
    HIDDEN_STATES,
    Array,
    ForwardBatch,
    Input,
    Outputs,
)
from tokenmill.backends.programs import TEXT, sampled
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
from tokenmill.messages.step import (
    IntermediateTensors,
    Masks,
    Spans,
    StepPlan,
    StepResult,
    TokenMask,
)
from tokenmill.messages.transfer import KVConnectorOutput, merge_outputs
from tokenmill.speculation.proposer import Context
from tokenmill.speculation.speculator import Speculator
from tokenmill.worker.batch import BatchBuilder
from tokenmill.worker.cross_cache import CrossCache
from tokenmill.worker.draft_head import HeadProposer
from tokenmill.worker.live import LiveWorker
from tokenmill.worker.media import MediaEmbeddings
from tokenmill.worker.results import Layout, Placed, read_pooled, read_sampled, read_token_vectors
from tokenmill.worker.sampling import SampledLauncher
from tokenmill.worker.table import Entry, RequestTable

Yield = Literal["tokens", "vectors", "token_vectors", "hidden"]
"""What a worker's share of the model ends in."""

_IDLE_WAIT = 0.005
"""Seconds that a step without spans waits for a transfer."""


class _Run:
    """A pass of the text program whose logits are sampled."""

    def __init__(
        self,
        layout: Layout,
        batch: ForwardBatch[Array],
        sample: Callable[[Mapping[int, TokenMask]], Callable[[], Outputs]],
    ) -> None:
        self.layout, self.batch, self._sample = layout, batch, sample
        self.masks: Masks = {}
        self._wait: Callable[[], Outputs] | None = None
        self._outputs: Outputs | None = None

    @property
    def is_read(self) -> bool:
        return self._outputs is not None

    def start_sampling(self, masks: Masks) -> None:
        self.masks, self._wait = masks, self._sample(self.layout.masks_by_row(masks))

    def outputs(self) -> Outputs:
        assert self._wait is not None
        self._outputs = self._outputs or self._wait()
        return self._outputs


@dataclass(slots=True)
class _Step:
    plan: StepPlan
    report: KVConnectorOutput | None
    """Of the stages before."""
    began_at: float = field(default_factory=time.perf_counter)
    contexts: Sequence[Context] = ()
    run: _Run | None = None
    result: StepResult | IntermediateTensors = field(default_factory=StepResult)
    """Of a step without a run."""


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
        self._launcher = SampledLauncher(runner)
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
        self._cross = speech and media and CrossCache(self._launcher.launch, table, media, speech)
        self._latest: _Step | None = None
        self._finished_at = 0.0

    def begin(
        self, plan: StepPlan, incoming: IntermediateTensors | None = None
    ) -> Callable[[], StepResult | IntermediateTensors]:
        """Start a step. Call the results in order, each once. A last stage gives `StepResult`.

        If the plan awaits masks, call `restrict` before its result and before the next plan.
        """
        self._apply(plan)
        step = _Step(plan, incoming.kv_connector_output if incoming else None)
        if self._speculator:
            step.contexts = self._speculator.follow(plan)
        self._launch(step, incoming)
        self._latest = step
        if not plan.awaits_masks:
            self.restrict({})
        return lambda: self._finish(step)

    def restrict(self, masks: Masks) -> None:
        """Give the latest step its masks, which lets it sample."""
        step = self._latest
        assert step is not None
        if run := step.run:
            run.start_sampling(masks)
            if self._draft_head:  # Before a connector saves the blocks, which hold its cache too.
                self._draft_head.extend(run.batch, run.layout.placed(), run.outputs)
        if self._connector:
            transfers = step.plan.transfers
            self._connector.start(self._live.salted(transfers) if self._live else transfers)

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
        self._latest, self._thread_pools, self._live = None, (), None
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

    def _launch(self, step: _Step, incoming: IntermediateTensors | None) -> None:
        spans = step.plan.spans
        if self._yields == "hidden":
            step.result = IntermediateTensors({})
        if not spans:
            return
        layout, builder = self._build(spans)
        batch: ForwardBatch[Array] = builder.build()
        if self._cross:
            self._cross.fill(spans.others)
            if not len(batch.token_ids):
                step.result = StepResult([()] * len(spans))
                return
        elif self._media:
            embeddings = self._media.inputs_for(layout.others, len(layout.decodes))
            batch = ForwardBatch(**batch.arrays, **embeddings)
        if incoming:  # The outputs of the stage before are this one's inputs of the same names.
            batch = ForwardBatch(**batch.arrays, **incoming.tensors)
        if self._yields == "tokens":
            sample = self._launcher.start(TEXT, batch, builder.rows, step.plan.awaits_masks)
            step.run = _Run(layout, batch, sample)
            return
        tensors = self._launcher.launch(TEXT, batch)().tensors
        if self._yields == "hidden":
            step.result = IntermediateTensors(tensors)
        else:
            read = read_pooled if self._yields == "vectors" else read_token_vectors
            step.result = read(layout.others, tensors[HIDDEN_STATES])

    def _finish(self, step: _Step) -> StepResult | IntermediateTensors:
        plan, result, report = step.plan, step.result, step.report
        if self._connector:
            is_idle = not (plan.spans or plan.releases)
            report = merge_outputs(report, self._connector.poll(_IDLE_WAIT * is_idle))
        if run := step.run:
            result = read_sampled(run.layout, sampled(run.outputs()), run.masks)
            if self._speculator:
                seconds = time.perf_counter() - max(step.began_at, self._finished_at)
                is_overtaken = step is not self._latest
                self._speculator.add_drafts(plan, step.contexts, result, seconds, is_overtaken)
                self._finished_at = time.perf_counter()
        return result if report is None else replace(result, kv_connector_output=report)

    def _build(self, spans: Spans) -> tuple[Layout, BatchBuilder]:
        builder = BatchBuilder(self._table, self._inputs, self._pending_token)
        entries = self._table.update_decodes(spans)
        builder.add_decodes(entries, spans)
        others = []
        for span in spans.others:
            entry = self._table.update(span)
            text = self._cross.text_of(span) if self._cross else span
            others.append(
                Placed(entry.request, span, builder.add(entry, text) if text else range(0))
            )
        return Layout(spans, [entry.request for entry in entries], others), builder

    def _pending_token(self, entry: Entry) -> int:
        """The device fills it in, unless the host has it already or needs it for a penalty."""
        assert self._latest is not None
        run = self._latest.run
        assert run is not None
        if (
            self._overlaps
            and not run.is_read
            and (self._launcher.counts_on_device or not entry.request.sampling.penalizes)
        ):
            return ~entry.sampler_row
        return int(sampled(run.outputs()).token_ids[entry.sampler_row])
