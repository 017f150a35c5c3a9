"""Structured output in the engine: adds token masks to plans, and advances each grammar."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenmill.engine.mask_threads import MaskThreads
from tokenmill.grammar.constraint import ConstraintError, TokenConstraint, allows
from tokenmill.messages.request import EngineOutput, RequestId
from tokenmill.messages.step import StepPlan, TokenMask

logger = logging.getLogger(__name__)


class Sequences(Protocol):
    """What `Constraints` needs of the scheduler."""

    def set_paused(self, request_id: RequestId, is_paused: bool) -> None: ...

    def drafts_of(self, request_id: RequestId) -> tuple[int, ...]: ...

    def abort(self, request_id: RequestId) -> None: ...


@dataclass(slots=True, eq=False)
class _Constrained:
    """One sequence. While it is paused, this belongs to a mask thread."""

    request_id: RequestId
    constraint: TokenConstraint
    masks: tuple[TokenMask, ...]
    """For its next token, and for the token after each draft."""
    new_tokens: Sequence[int] = ()
    drafts: Sequence[int] = ()
    error: str | None = None
    seconds: float = 0.0
    is_dropped: bool = False

    def run(self) -> None:
        if self.is_dropped:
            return
        try:
            for token_id in self.new_tokens:
                self.constraint.advance(token_id)
            self.masks = masks_for_drafts(self.constraint, self.drafts)
        except ConstraintError as error:
            self.error = str(error)
        except BaseException as error:  # Which is what a panic in Rust derives from.
            logger.exception("A grammar failed")
            self.error = f"its grammar failed: {error!r}"


class Constraints:
    """Holds each constraint with the masks for its next tokens.

    They are computed on other threads as soon as the token before is known, and the sequence is in
    no plan until then. So a slow mask delays only its own sequence, and a grammar that allows no
    further token is found when its sequence can be dropped without changing a plan.
    """

    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._active: dict[RequestId, _Constrained] = {}
        self._threads = MaskThreads[_Constrained]()

    def add(
        self, request_id: RequestId, constraint: TokenConstraint, reply: tuple[int, ...] = ()
    ) -> None:
        """`constraint` is at the start of the reply, of which some tokens may be known."""
        self._active[request_id] = _Constrained(request_id, constraint, (constraint.mask(),))
        if reply:
            self.advance([EngineOutput(request_id, reply, (), (), 0, None)], step_seconds=0)

    def drop(self, request_id: RequestId) -> None:
        if constrained := self._active.pop(request_id, None):
            constrained.is_dropped = True

    def clear(self) -> None:
        for request_id in list(self._active):
            self.drop(request_id)

    def close(self) -> None:
        self.clear()
        self._threads.join()

    def restrict(self, plan: StepPlan) -> StepPlan:
        """The plan, with masks for each constrained span that samples."""
        if not self._active:
            return plan
        masks = {
            span.request_id: self._active[span.request_id].masks[: len(span.drafts) + 1]
            for span in plan.spans
            if span.samples and span.request_id in self._active
        }
        return plan._replace(masks=masks)

    def advance(self, outputs: Iterable[EngineOutput], step_seconds: float) -> None:
        """Start on the masks that follow a step's tokens, and pause their sequences."""
        if not self._active:
            return
        jobs = []
        for output in outputs:
            if output.finish_reason is not None:
                self.drop(output.request_id)
            elif constrained := self._active.get(output.request_id):
                constrained.new_tokens = output.token_ids
                constrained.drafts = self._sequences.drafts_of(output.request_id)
                self._sequences.set_paused(output.request_id, True)
                jobs.append(constrained)
        self._threads.start(jobs, step_seconds)

    def resume(self, *, is_idle: bool) -> list[EngineOutput]:
        """Let the sequences go on whose masks are ready. Each that cannot ends in `error`."""
        failures = []
        for constrained in self._threads.collect(is_idle=is_idle):
            request_id = constrained.request_id
            if constrained.is_dropped:
                continue
            if constrained.error is None:
                self._sequences.set_paused(request_id, False)
            else:
                self.drop(request_id)
                self._sequences.abort(request_id)
                failures.append(EngineOutput(request_id, (), (), (), 0, "error", constrained.error))
        return failures


def masks_for_drafts(constraint: TokenConstraint, drafts: Sequence[int]) -> tuple[TokenMask, ...]:
    """The mask before the drafts and after each, until one is forbidden or leads to a dead end."""
    masks, lookahead = [constraint.mask()], None
    with contextlib.suppress(ConstraintError):
        for token in drafts:
            if not allows(masks[-1], token):
                break
            lookahead = lookahead or constraint.fork()
            lookahead.advance(token)
            masks.append(lookahead.mask())
    return tuple(masks)
