"""A scheduler and a fake worker, stepped by hand."""

from collections.abc import Iterable

from tests.support.fake_worker import FakeWorker
from tokenmill.config.sections import CacheRules, SchedulerConfig, StepLimits
from tokenmill.messages.request import EngineOutput, EngineRequest
from tokenmill.scheduler.scheduler import Scheduler


class Rig:
    """A scheduler with blocks of 4 tokens, and a fake worker."""

    def __init__(
        self,
        seqs=8,
        tokens=64,
        rows=64,
        blocks=64,
        caching=True,
        policy="fcfs",
        store=None,
        slots=0,
        **more,
    ) -> None:
        """With state `slots`, the model is recurrent."""
        limits = StepLimits(seqs, tokens, rows, num_state_slots=slots, blocks_per_state=2)
        more.setdefault("rules", CacheRules(is_recurrent=slots > 0))
        config = SchedulerConfig(limits, blocks, caching, policy, 4, **more)
        self.scheduler, self.worker = Scheduler(config, store), FakeWorker(config, store=store)
        self.outputs: list[EngineOutput] = []
        self.drafts: tuple[int, ...] = ()
        """What every draw comes with."""

    def add(self, request_id: int, prompt: Iterable[int], max_tokens: int = 1, **options) -> None:
        self.scheduler.add(EngineRequest(request_id, tuple(prompt), max_tokens, **options))

    def step(self) -> list[tuple[int, int, int]]:
        self.plan = plan = self.scheduler.schedule()
        result = self.worker.execute(plan)
        pairs = zip(plan.spans, result.token_ids, strict=True)
        result.drafts = {span.request_id: self.drafts for span, ids in pairs if ids and self.drafts}
        self.outputs += self.scheduler.commit(plan, result)
        return [span[:3] for span in plan.spans]

    def drain(self) -> list[int]:
        """Run to the end, and return the ids in order of finishing."""
        while self.scheduler.has_work:
            self.step()
        return [output.request_id for output in self.outputs if output.finish_reason]
