"""The constraints of the sequences in an engine: masks go into plans, tokens come back."""

import contextlib
from collections.abc import Callable, Sequence

from tokenmill.grammar.constraint import ConstraintError, TokenConstraint, allows
from tokenmill.messages.request import EngineOutput, RequestId
from tokenmill.messages.step import StepPlan, TokenMask


class Constraints:
    """Holds each constraint with the mask for its next token.

    A mask is computed as soon as the token before it is known. A dead end therefore shows between
    steps, when its sequence can be dropped without changing a plan.
    """

    def __init__(self) -> None:
        self._held: dict[RequestId, tuple[TokenConstraint, TokenMask]] = {}

    def add(self, request_id: RequestId, constraint: TokenConstraint) -> None:
        self._held[request_id] = constraint, constraint.mask()

    def drop(self, request_id: RequestId) -> None:
        self._held.pop(request_id, None)

    def restrict(self, plan: StepPlan) -> StepPlan:
        """The plan, with masks for each constrained span that samples."""
        if not self._held:
            return plan
        masks = {
            span.request_id: _masks_along(*self._held[span.request_id], span.drafts)
            for span in plan.spans
            if span.samples and span.request_id in self._held
        }
        return plan._replace(masks=masks)

    def advance(
        self, outputs: list[EngineOutput], abort: Callable[[RequestId], object]
    ) -> list[EngineOutput]:
        """Follow a step's tokens. A sequence that cannot go on is aborted, and ends in `error`."""
        if not self._held:
            return outputs
        return [self._follow(output, abort) for output in outputs]

    def _follow(self, output: EngineOutput, abort: Callable[[RequestId], object]) -> EngineOutput:
        if output.request_id not in self._held:
            return output
        constraint, _ = self._held.pop(output.request_id)
        try:
            for token_id in output.token_ids:
                constraint.advance(token_id)
            if output.finish_reason is None:
                self.add(output.request_id, constraint)
        except ConstraintError as error:
            abort(output.request_id)
            return output._replace(finish_reason="error", error=str(error))
        return output


def _masks_along(
    constraint: TokenConstraint, first: TokenMask, drafts: Sequence[int]
) -> tuple[TokenMask, ...]:
    """The mask before the drafts and after each, as far as they are allowed and lead on."""
    masks, scout = [first], None
    with contextlib.suppress(ConstraintError):
        for token in drafts:
            if not allows(masks[-1], token):
                break
            scout = scout or constraint.fork()
            scout.advance(token)
            masks.append(scout.mask())
    return tuple(masks)
