"""Beam search, in rounds of one-token sequences. It ranks and ends as Transformers' does.

The engine knows nothing of beams. Each round sends every beam as a new prompt, of which the prefix
cache holds all but the last block.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenmill.engine.interface import Engine
from tokenmill.grammar.constraint import TokenConstraint, mask_of
from tokenmill.messages.request import EngineOutput, EngineRequest, RequestId, Sampling
from tokenmill.messages.scores import TokenScore
from tokenmill.messages.step import TokenMask


class _LazyConstraint:
    """A beam's constraint, which takes the beam's last token when its mask is first needed."""

    def __init__(self, constraint: TokenConstraint, token_id: int | None) -> None:
        self._constraint = constraint.fork()
        self._token_id = token_id

    def mask(self) -> TokenMask:
        return self._advanced().mask()

    def after(self, token_id: int) -> "_LazyConstraint":
        """For a longer beam. An engine in another process has called `mask` only on a copy."""
        return _LazyConstraint(self._advanced(), token_id)

    def _advanced(self) -> TokenConstraint:
        if self._token_id is not None:
            token_id, self._token_id = self._token_id, None
            self._constraint.advance(token_id)
        return self._constraint


class _Replay:
    """Forces a beam's last token once more, and then allows what the beam's constraint does.

    The engine thus computes that mask as it does all others, where it delays no other request.
    """

    def __init__(self, forced: TokenMask | None, constraint: _LazyConstraint) -> None:
        self._forced = forced
        self._constraint = constraint

    def mask(self) -> TokenMask:
        return self._constraint.mask() if self._forced is None else self._forced

    def advance(self, token_id: int) -> None:
        self._forced = None

    def fork(self) -> "_Replay":
        return _Replay(self._forced, self._constraint)


class _Beam(NamedTuple):
    scores: tuple[TokenScore, ...]
    """One for each token of the reply."""
    logprob: float
    constraint: _LazyConstraint | None

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(score.token_id for score in self.scores)


class _Candidate(NamedTuple):
    logprob: float
    parent: _Beam
    score: TokenScore


class BeamSearch:
    """One search. Its width is the number of `choices`, which receive its results, best first."""

    def __init__(
        self,
        choices: Sequence[EngineRequest],
        constraint: TokenConstraint | None,
        length_penalty: float,
    ) -> None:
        self.num_results = self._width = len(choices)
        self._choices = choices
        self._request = choices[0]
        self._length_penalty = length_penalty
        self._running = [_Beam((), 0.0, _LazyConstraint(constraint, None) if constraint else None)]
        self._finished: list[_Beam] = []
        self._first_output: EngineOutput | None = None
        self._error: str | None = None

    def next_round(self) -> list[tuple[EngineRequest, TokenConstraint | None]]:
        """A sequence for each beam, which still needs an id. None are left at the search's end."""
        return list(map(self._sequence, self._running))

    def advance(self, outputs: Sequence[EngineOutput]) -> None:
        """Take the last outputs of a round's sequences, in their order."""
        if fault := next((output for output in outputs if output.retryable), None):
            # Going on without that beam would give another answer.
            self._first_output, self._error = fault, fault.error
            self._running, self._finished = [], []
            return
        self._first_output = self._first_output or outputs[0]
        length = len(self._running[0].scores) + 1
        candidates = sorted(self._candidates(outputs), key=lambda each: -each.logprob)
        self._running = []
        for place, (logprob, parent, score) in enumerate(candidates):
            if len(self._running) == self._width:
                break
            scores = (*parent.scores, score)
            if score.token_id in self._request.stop_token_ids or length == self._request.max_tokens:
                if place < self._width:
                    self._finished.append(_Beam(scores, logprob, None))
            else:
                constraint = parent.constraint and parent.constraint.after(score.token_id)
                self._running.append(_Beam(scores, logprob, constraint))
        self._finished.sort(key=lambda beam: -self._rating(beam))
        del self._finished[self._width :]
        if len(self._finished) == self._width and all(
            self._rating(beam) <= self._rating(self._finished[-1]) for beam in self._running
        ):
            self._running = []

    def results(self) -> list[EngineOutput]:
        """The only output of each choice. Those from `num_results` on are empty."""
        assert self._first_output is not None
        blank = self._first_output._replace(token_ids=(), scores=())
        if not self._finished:
            error = self._error or "no beam could be finished"
            failed = blank._replace(finish_reason="error", error=error)
            return [failed._replace(request_id=choice.id) for choice in self._choices]
        self.num_results = len(self._finished)
        outputs = [blank._replace(request_id=choice.id) for choice in self._choices]
        for index, beam in enumerate(self._finished):
            stopped = beam.scores[-1].token_id in self._request.stop_token_ids
            outputs[index] = outputs[index]._replace(
                token_ids=beam.token_ids,
                scores=beam.scores,
                finish_reason="stop" if stopped else "length",
            )
        return outputs

    def _candidates(self, outputs: Sequence[EngineOutput]) -> Iterator[_Candidate]:
        request = self._request
        for beam, output in zip(self._running, outputs, strict=True):
            if output.error is not None:
                self._error = output.error
                continue
            position = output.scores[-1]
            tokens = position.listed
            if len(beam.scores) < request.min_tokens:
                # As in sampling, `min_tokens` gives way if a constraint allows only an end.
                others = tuple(t for t in tokens if t.token_id not in request.stop_token_ids)
                tokens = others or tokens
            for token in tokens:
                score = TokenScore(token.token_id, token.logprob, token.rank, position.top)
                yield _Candidate(beam.logprob + token.logprob, beam, score)

    def _sequence(self, beam: _Beam) -> tuple[EngineRequest, TokenConstraint | None]:
        request, listing, reply = self._request, self._request.listing, beam.token_ids
        assert listing is not None
        vocab_size, constraint, replayed = listing.depth, None, 0
        if beam.constraint is None:
            listing = listing._replace(depth=min(listing.size, vocab_size))
        else:
            replayed = min(len(reply), 1)
            forced = mask_of(reply[-1:], vocab_size) if replayed else None
            constraint = _Replay(forced, beam.constraint)
        sequence = dataclasses.replace(
            request,
            prompt=request.prompt + reply[: len(reply) - replayed],
            max_tokens=1 + replayed,
            min_tokens=0,
            sampling=Sampling(temperature=0.0),
            listing=listing,
            prompt_logprobs=None if reply else request.prompt_logprobs,
            group=request.id if request.group is None else request.group,
        )
        return sequence, constraint

    def _rating(self, beam: _Beam) -> float:
        return beam.logprob / float(len(beam.scores) ** self._length_penalty)


class BeamRounds:
    """Runs the rounds of every search on one engine. Like it, it belongs to one thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids = map(RequestId, itertools.count(-1, -1))  # Ordinary sequences count upwards.
        self._rounds: dict[BeamSearch, dict[RequestId, EngineOutput | None]] = {}
        self._searches: dict[RequestId, BeamSearch] = {}

    def start(self, search: BeamSearch) -> bool:
        """Queue the search's next round. False if it has ended."""
        sequences = search.next_round()
        for sequence, constraint in sequences:
            id_ = next(self._ids)
            self._searches[id_] = search
            self._rounds.setdefault(search, {})[id_] = None
            self._engine.add(dataclasses.replace(sequence, id=id_), constraint)
        return bool(sequences)

    def abort(self, search: BeamSearch) -> None:
        ids = [id_ for id_ in self._rounds.pop(search, ()) if self._searches.pop(id_, None)]
        self._engine.abort(ids)

    def clear(self) -> None:
        self._rounds.clear()
        self._searches.clear()

    def resolve(self, outputs: Iterable[EngineOutput]) -> Iterable[EngineOutput]:
        """A step's outputs without those of beams, and with the results of searches that ended."""
        return self._resolve(outputs) if self._searches else outputs

    def _resolve(self, outputs: Iterable[EngineOutput]) -> Iterator[EngineOutput]:
        for output in outputs:
            if output.request_id >= 0:
                yield output
            elif output.finish_reason and (search := self._searches.pop(output.request_id, None)):
                round_ = self._rounds[search]
                round_[output.request_id] = output
                if all(round_.values()):
                    search.advance([each for each in self._rounds.pop(search).values() if each])
                    if not self.start(search):
                        yield from search.results()
