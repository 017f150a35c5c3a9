"""Decides how much to draft, from measured acceptance and measured step costs.

A guess goes into the next step if the tokens that it should add outweigh those that its time would
have given otherwise. So one stream on a large model gets long drafts, and a full batch or
unpredictable text gets none. Timing decides only what is drafted, never what is drawn.
"""

from collections.abc import Sequence

from tokenmill.messages.request import RequestId
from tokenmill.messages.step import SpanResult, StepPlan
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.proposer import Context, Proposer

_MEMORY = 0.99
"""What is left of an outcome's weight after each further outcome of its grade."""
_PRIOR_WEIGHT = 3.0
_LEAST_CHANCE = 0.08
"""Even a position that seems free costs a row of logits and the Python around it."""
_PROBE_SHARE = 0.01
"""Of the time, spent on guesses that do not seem worth it, to notice when they are again."""
_REPLY_AHEAD = 16
"""A reply is expected to go on for this many tokens more than it has had."""


class Acceptance:
    """How often each grade of guess comes up, and how often it is right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances = list(priors)
        self._weights = [_PRIOR_WEIGHT] * len(priors)
        self._shares = [1 / len(priors)] * len(priors)

    def record(self, grade: int, was_right: bool) -> None:
        weight = self._weights[grade] = self._weights[grade] * _MEMORY + 1
        self.chances[grade] += (was_right - self.chances[grade]) / weight
        self._shares = [share * 0.97 for share in self._shares]
        self._shares[grade] += 0.03

    def worth(self, reach: float, price: float) -> float:
        """The tokens that a guess not yet made should gain, if it is needed with the chance `reach`
        and verifying it costs `price` tokens. One that turns out to be poor is not verified."""
        return sum(
            share * max(0.0, reach * chance - price)
            for share, chance in zip(self._shares, self.chances, strict=True)
        )


class Speculator:
    def __init__(self, proposer: Proposer, max_drafts: int) -> None:
        self._proposer = proposer
        self._max_drafts = max_drafts
        self._contexts: dict[RequestId, Context] = {}
        self._acceptance = Acceptance(proposer.priors)
        self._costs = StepCosts()
        self._probe_seconds = 0.0

    def follow(self, plan: StepPlan) -> None:
        for request_id in plan.releases:
            del self._contexts[request_id]
            self._proposer.release(request_id)
        for request, output, *_ in plan.admissions:
            self._contexts[request.id] = Context(request, [*request.prompt, *output])

    def add_drafts(
        self, plan: StepPlan, results: Sequence[SpanResult], seconds: float
    ) -> list[SpanResult]:
        """Learn from a step that took `seconds`, and draft for the sequences that go on."""
        self._costs.record(sum(span.end - span.start for span in plan.spans), seconds)
        self._probe_seconds += _PROBE_SHARE * seconds
        going = []
        for span, result in zip(plan.spans, results, strict=True):
            context = self._contexts.get(span.request_id)
            if context and result.token_ids:
                self._learn(context, result.token_ids)
                stops = context.request.stop_token_ids
                if _tokens_left(context) > 1 and stops.isdisjoint(result.token_ids):
                    going.append(context)
        drafts = self._draft(going, len(plan.spans)) if going else {}
        return [
            result._replace(drafts=tuple(drafts[span.request_id]))
            if span.request_id in drafts
            else result
            for span, result in zip(plan.spans, results, strict=True)
        ]

    def reset(self) -> None:
        self._contexts.clear()
        self._proposer.reset()

    def close(self) -> None:
        self._proposer.close()

    def _learn(self, context: Context, drawn: Sequence[int]) -> None:
        """A guess that was not verified counts too: the token at its position is known now."""
        for guess, token in zip(context.guesses, drawn, strict=False):
            self._acceptance.record(guess.grade, guess.token == token)
        context.guesses.clear()
        context.tokens += drawn

    def _draft(self, contexts: list[Context], num_spans: int) -> dict[RequestId, list[int]]:
        """Lengthen the drafts a position at a time, while that raises the tokens per second."""
        proposer, costs, chances = self._proposer, self._costs, self._acceptance.chances
        drafts: dict[RequestId, list[int]] = {}
        reach = dict.fromkeys(contexts, 1.0)
        num_tokens, expected, drafting = num_spans, float(num_spans), 0.0
        for depth in range(self._max_drafts):
            rate = expected / (costs(num_tokens) + drafting)
            longer = num_tokens + len(reach)
            price = rate * (costs(longer) - costs(num_tokens)) / len(reach)
            # A size is offered at half price and not passed until its cost has been measured.
            price = max(price / 2 if costs.is_untried(longer) else price, _LEAST_CHANCE)
            chosen = self._worth_guessing(reach, rate, price)
            if not chosen and not depth:
                chosen = self._probe(contexts)
            if not chosen:
                break
            drafting += proposer.round_cost(len(chosen))
            earlier, reach = reach, {}
            for context, guess in zip(chosen, proposer.guess(chosen), strict=True):
                if guess is None:
                    continue
                context.guesses.append(guess)
                chance = earlier[context] * chances[guess.grade]
                if chance > price:
                    drafts.setdefault(context.request.id, []).append(guess.token)
                    num_tokens, expected = num_tokens + 1, expected + chance
                    stops = context.request.stop_token_ids
                    if depth + 2 < _tokens_left(context) and guess.token not in stops:
                        reach[context] = chance
            if not reach or costs.is_untried(num_tokens):
                break
        return drafts

    def _worth_guessing(
        self, reach: dict[Context, float], rate: float, price: float
    ) -> list[Context]:
        proposer = self._proposer
        if not proposer.round_cost(len(reach)):
            return list(reach)
        each = rate * proposer.round_cost(len(reach)) / len(reach)
        gains = {}
        for context, chance in reach.items():
            gain = self._acceptance.worth(chance, price)
            replied = len(context.tokens) - len(context.request.prompt)
            steps = min(replied + _REPLY_AHEAD, _tokens_left(context))
            if (gain - each) * steps > rate * proposer.catch_up_cost(context):
                gains[context] = gain
        is_worth_it = gains and sum(gains.values()) > rate * proposer.round_cost(len(gains))
        return list(gains) if is_worth_it else []

    def _probe(self, contexts: Sequence[Context]) -> list[Context]:
        cheapest = min(contexts, key=self._proposer.catch_up_cost)
        cost = self._proposer.round_cost(1) + self._proposer.catch_up_cost(cheapest)
        if cost > self._probe_seconds:
            return []
        self._probe_seconds = min(self._probe_seconds - cost, cost)
        return [cheapest]


def _tokens_left(context: Context) -> int:
    return len(context.request.prompt) + context.request.max_tokens - len(context.tokens)
