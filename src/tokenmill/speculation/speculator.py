"""Decides how much to draft, from measured acceptance and measured step costs.

A proposed token goes into the next step if its expected gain, in tokens, exceeds what the time to
verify it would otherwise yield. So one stream on a large model gets long drafts, and a full batch
or unpredictable text gets none. Timing decides only what is drafted, never what is sampled.
"""

from collections.abc import Sequence

from tokenmill.messages.request import RequestId
from tokenmill.messages.step import SpanResult, StepPlan
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.proposer import Context, Proposer

_DECAY = 0.99
"""The decay of the moving average of a bucket's acceptance rate, for each new outcome."""
_PRIOR_WEIGHT = 3.0
_MIN_PRICE = 0.08
"""The lowest cost of a draft token, in tokens: each takes a row of logits and some Python."""
_PROBE_SHARE = 0.01
"""The share of time for proposals that seem unprofitable, to notice when that changes."""
_REPLY_AHEAD = 16
"""A reply is expected to continue for its length so far, plus this many tokens."""


class Acceptance:
    """How often each confidence bucket occurs, and its acceptance rate."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates = list(priors)
        self._weights = [_PRIOR_WEIGHT] * len(priors)
        self._shares = [1 / len(priors)] * len(priors)

    def record(self, bucket: int, was_accepted: bool) -> None:
        weight = self._weights[bucket] = self._weights[bucket] * _DECAY + 1
        self.rates[bucket] += (was_accepted - self.rates[bucket]) / weight
        self._shares = [share * 0.97 for share in self._shares]
        self._shares[bucket] += 0.03

    def expected_gain(self, reach: float, price: float) -> float:
        """The expected gain of one more proposal, in tokens. `reach` is the probability that all
        before it are accepted, and `price` the tokens that verifying it costs, if that is done."""
        return sum(
            share * max(0.0, reach * chance - price)
            for share, chance in zip(self._shares, self.rates, strict=True)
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
        """Learn from a step that took `seconds`, and draft for the sequences that continue."""
        self._costs.record(sum(span.end - span.start for span in plan.spans), seconds)
        self._probe_seconds += _PROBE_SHARE * seconds
        continuing = []
        for span, result in zip(plan.spans, results, strict=True):
            context = self._contexts.get(span.request_id)
            if context and result.token_ids:
                self._learn(context, result.token_ids)
                stops = context.request.stop_token_ids
                if _tokens_left(context) > 1 and stops.isdisjoint(result.token_ids):
                    continuing.append(context)
        drafts = self._draft(continuing, len(plan.spans)) if continuing else {}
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

    def _learn(self, context: Context, sampled: Sequence[int]) -> None:
        """A proposal that was not verified counts too: the token at its position is known now."""
        for proposal, token in zip(context.proposals, sampled, strict=False):
            self._acceptance.record(proposal.bucket, proposal.token == token)
        context.proposals.clear()
        context.tokens += sampled

    def _draft(self, contexts: list[Context], num_spans: int) -> dict[RequestId, list[int]]:
        """Lengthen the drafts a position at a time, while that raises the tokens per second."""
        proposer, costs, rates = self._proposer, self._costs, self._acceptance.rates
        drafts: dict[RequestId, list[int]] = {}
        reach = dict.fromkeys(contexts, 1.0)
        num_tokens, expected, drafting = num_spans, float(num_spans), 0.0
        for depth in range(self._max_drafts):
            rate = expected / (costs(num_tokens) + drafting)
            longer = num_tokens + len(reach)
            price = rate * (costs(longer) - costs(num_tokens)) / len(reach)
            # An unmeasured step size counts at half its cost, and drafting stops at that size.
            price = max(price / 2 if costs.is_untried(longer) else price, _MIN_PRICE)
            chosen = self._worth_proposing(reach, rate, price)
            if not chosen and not depth:
                chosen = self._probe(contexts)
            if not chosen:
                break
            drafting += proposer.round_cost(len(chosen))
            earlier, reach = reach, {}
            for context, proposal in zip(chosen, proposer.propose(chosen), strict=True):
                if proposal is None:
                    continue
                context.proposals.append(proposal)
                chance = earlier[context] * rates[proposal.bucket]
                if chance > price:
                    drafts.setdefault(context.request.id, []).append(proposal.token)
                    num_tokens, expected = num_tokens + 1, expected + chance
                    stops = context.request.stop_token_ids
                    if depth + 2 < _tokens_left(context) and proposal.token not in stops:
                        reach[context] = chance
            if not reach or costs.is_untried(num_tokens):
                break
        return drafts

    def _worth_proposing(
        self, reach: dict[Context, float], rate: float, price: float
    ) -> list[Context]:
        proposer = self._proposer
        if not proposer.round_cost(len(reach)):
            return list(reach)
        each = rate * proposer.round_cost(len(reach)) / len(reach)
        gains = {}
        for context, chance in reach.items():
            gain = self._acceptance.expected_gain(chance, price)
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
