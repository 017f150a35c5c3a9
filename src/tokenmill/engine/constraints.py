"""Structured output in the engine: gives plans their token masks, and advances each grammar."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenmill.engine.mask_threads import MaskThreads, affordable
from tokenmill.grammar.constraint import ConstraintError, TokenConstraint, allows
from tokenmill.messages.request import EngineOutput, RequestId
from tokenmill.messages.step import Masks, Spans, TokenMask

logger = logging.getLogger(__name__)

_SHARE_AHEAD = 0.5
"""The masks of the sequences that run ahead are expected to take at most this much of a step."""


class Sequences(Protocol):
    """What `Constraints` needs of the scheduler."""

    def set_paused(self, request_id: RequestId, is_paused: bool) -> None: ...

    def set_may_run_ahead(self, request_id: RequestId, may_run_ahead: bool) -> None: ...

    def drafts_of(self, request_id: RequestId) -> tuple[int, ...]: ...

    def abort(self, request_id: RequestId) -> None: ...


@dataclass(slots=True, eq=False)
class _Constrained:
    """One sequence. While it is computing, this belongs to a mask thread."""

    request_id: RequestId
    constraint: TokenConstraint
    masks: tuple[TokenMask, ...]
    """For its next token, and for the token after each draft."""
    new_tokens: Sequence[int] = ()
    drafts: Sequence[int] = ()
    error: str | None = None
    seconds: float = 0.0
    is_dropped: bool = False
    is_computing: bool = False
    runs_ahead: bool = False
    """Whether its next span may be planned before the masks for it are ready."""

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

    If the engine plans ahead, a sequence whose masks have been quick is in the next plan already,
    and they are computed during its forward pass. If one is late after all, that span gives no
    token, and the sequence waits like any other.
    """

    def __init__(self, sequences: Sequences, runs_ahead: bool) -> None:
        self._sequences = sequences
        self._runs_ahead = runs_ahead
        self._urgent: list[_Constrained] = []
        """Those that run ahead and are computing."""
        self._step_seconds = 0.0
        self._active: dict[RequestId, _Constrained] = {}
        self._threads = MaskThreads[_Constrained]()

    def add(
        self, request_id: RequestId, constraint: TokenConstraint, reply: tuple[int, ...] = ()
    ) -> None:
        """`constraint` is at the start of the reply, of which some tokens may be known."""
        self._active[request_id] = _Constrained(
            request_id, constraint, (constraint.mask(),), runs_ahead=self._runs_ahead and not reply
        )
        if reply:
            self._sequences.set_may_run_ahead(request_id, False)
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

    def restricts(self, spans: Spans) -> bool:
        return bool(self._active) and any(id_ in self._active for id_, _ in _sampled(spans))

    def masks_for(self, spans: Spans) -> Masks:
        """For each constrained span that samples."""
        return {
            request_id: () if constrained.is_computing else constrained.masks[:count]
            for request_id, count in _sampled(spans)
            if (constrained := self._active.get(request_id))
        }

    def advance(self, outputs: Iterable[EngineOutput], step_seconds: float) -> None:
        """Start on the masks that follow a step's tokens, and pause the sequences that wait."""
        if not self._active:
            return
        urgent, others = [], []
        for output in outputs:
            if output.finish_reason is not None:
                self.drop(output.request_id)
            elif constrained := self._active.get(output.request_id):
                constrained.new_tokens, constrained.is_computing = output.token_ids, True
                constrained.drafts = self._sequences.drafts_of(output.request_id)
                if constrained.runs_ahead:
                    urgent.append(constrained)
                else:
                    self._sequences.set_paused(output.request_id, True)
                    others.append(constrained)
        self._urgent += urgent
        self._step_seconds = step_seconds
        self._threads.start(others, step_seconds, urgent)

    def resume(self, *, is_idle: bool) -> list[EngineOutput]:
        """Let the sequences go on whose masks are ready. Each that cannot ends in `error`."""
        if not (done := self._threads.collect(is_idle=is_idle)) and not self._urgent:
            return []
        failures = []
        quick = set(affordable(done, _SHARE_AHEAD * self._step_seconds) if self._runs_ahead else ())
        for constrained in done:
            request_id, constrained.is_computing = constrained.request_id, False
            if constrained.is_dropped:
                continue
            if constrained.error is None:
                self._set_pace(constrained, runs_ahead=constrained in quick)
            else:
                self.drop(request_id)
                self._sequences.abort(request_id)
                failures.append(EngineOutput(request_id, (), (), (), 0, "error", constrained.error))
        for constrained in self._urgent:
            if constrained.is_computing and not constrained.is_dropped:
                self._set_pace(constrained, runs_ahead=False)
        self._urgent.clear()
        return failures

    def _set_pace(self, constrained: _Constrained, runs_ahead: bool) -> None:
        self._sequences.set_paused(constrained.request_id, constrained.is_computing)
        if constrained.runs_ahead != runs_ahead:
            constrained.runs_ahead = runs_ahead
            self._sequences.set_may_run_ahead(constrained.request_id, runs_ahead)


def _sampled(spans: Spans) -> Iterator[tuple[RequestId, int]]:
    """The requests that sample, each with its number of rows."""
    yield from zip(spans.request_ids, itertools.repeat(1))
    yield from ((span.request_id, len(span.drafts) + 1) for span in spans.others if span.samples)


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
