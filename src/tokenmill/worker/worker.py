"""One step: apply the plan, run the batch, read the results."""

from tokenmill.backends.backend import Runner
from tokenmill.backends.batch import Drawn
from tokenmill.messages.request import TokenScore
from tokenmill.messages.step import SpanResult, StepPlan, StepResult
from tokenmill.worker.batch import BatchBuilder
from tokenmill.worker.table import RequestTable


class Worker:
    def __init__(self, runner: Runner, table: RequestTable) -> None:
        self._runner = runner
        self._table = table

    def execute(self, plan: StepPlan) -> StepResult:
        table = self._table
        for request_id in plan.releases:
            table.release(request_id)
        for admission in plan.admissions:
            table.admit(admission)
        for source, target in plan.copies:
            self._runner.copy_block(source, target)
        if not plan.spans:
            return StepResult(())
        builder = BatchBuilder()
        for span in plan.spans:
            entry = table[span.request_id]
            if span.new_blocks:
                table.add_blocks(entry, span.new_blocks)
            builder.add(entry, span, plan.masks.get(span.request_id))
        return self._read(plan, self._runner.run(*builder.build(table.block_tables)))

    def reset(self) -> None:
        self._table.clear()

    def close(self) -> None:
        self._runner.close()

    def _read(self, plan: StepPlan, drawn: Drawn) -> StepResult:
        token_ids = drawn.token_ids.tolist()
        results = []
        row = 0
        for span in plan.spans:
            entry = self._table[span.request_id]
            request = entry.request
            prompt_scores: tuple[TokenScore, ...] = ()
            if span.scored:
                rows = range(row, row + len(span.scored))
                prompt_scores = tuple(_score(drawn, r, request.prompt_logprobs or 0) for r in rows)
                row = rows.stop
            if not span.samples:
                results.append(SpanResult((), (), prompt_scores))
                continue
            entry.append(token_ids[row])
            scores = () if request.logprobs is None else (_score(drawn, row, request.logprobs),)
            results.append(SpanResult((token_ids[row],), scores, prompt_scores))
            row += 1
        return StepResult(tuple(results))


def _score(drawn: Drawn, row: int, num_top: int) -> TokenScore:
    ids, logprobs = drawn.top_ids[row, :num_top], drawn.top_logprobs[row, :num_top]
    return TokenScore(
        token_id=int(drawn.token_ids[row]),
        logprob=float(drawn.logprobs[row]),
        rank=int(drawn.ranks[row]),
        top=tuple(zip(ids.tolist(), logprobs.tolist(), strict=True)),
    )
