"""Structured output in the engine: adds token masks to plans, and advances each grammar."""

import contextlib
from collections.abc import Callable, Sequence

from tokenmill.grammar.constraint import ConstraintError, TokenConstraint, allows
from tokenmill.messages.request import EngineOutput, RequestId
from tokenmill.messages.step import StepPlan, TokenMask


class Constraints:
    """Holds each constraint with the mask for its next token.

    A mask is computed as soon as the token before it is known. So a grammar that allows no further
    token is found between steps, when its sequence can be dropped without changing a plan.
    """

    def __init__(self) -> None:
        self._active: dict[RequestId, tuple[TokenConstraint, TokenMask]] = {}

    def add(self, request_id: RequestId, constraint: TokenConstraint) -> None:
        self._active[request_id] = constraint, constraint.mask()

    def drop(self, request_id: RequestId) -> None:
        self._active.pop(request_id, None)

    def restrict(self, plan: StepPlan) -> StepPlan:
        """The plan, with masks for each constrained span that samples."""
        if not self._active:
            return plan
        masks = {
            span.request_id: _masks_for_drafts(*self._active[span.request_id], span.drafts)
            for span in plan.spans
            if span.samples and span.request_id in self._active
        }
        return plan._replace(masks=masks)

    def advance(
        self, outputs: list[EngineOutput], abort: Callable[[RequestId], object]
    ) -> list[EngineOutput]:
        """Feed a step's tokens to the grammars. A sequence whose grammar fails ends in `error`."""
        if not self._active:
            return outputs
        return [self._advance_one(output, abort) for output in outputs]

    def _advance_one(
        self, output: EngineOutput, abort: Callable[[RequestId], object]
    ) -> EngineOutput:
        if output.request_id not in self._active:
            return output
        constraint, _ = self._active.pop(output.request_id)
        try:
            for token_id in output.token_ids:
                constraint.advance(token_id)
            if output.finish_reason is None:
                self.add(output.request_id, constraint)
        except ConstraintError as error:
            abort(output.request_id)
            return output._replace(finish_reason="error", error=str(error))
        return output


def _masks_for_drafts(
    constraint: TokenConstraint, first: TokenMask, drafts: Sequence[int]
) -> tuple[TokenMask, ...]:
    """The mask before the drafts and after each, until one is forbidden or leads to a dead end."""
    masks, lookahead = [first], None
    with contextlib.suppress(ConstraintError):
        for token in drafts:
            if not allows(masks[-1], token):
                break
            lookahead = lookahead or constraint.fork()
            lookahead.advance(token)
            masks.append(lookahead.mask())
    return tuple(masks)
