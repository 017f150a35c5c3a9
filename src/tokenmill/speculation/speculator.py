"""Decides how much to draft, from measured acceptance and measured step costs.

A proposed token goes into the next step if its expected gain, in tokens, exceeds what the time to
verify it would otherwise yield. So one stream on a large model gets long drafts, and a full batch
or unpredictable text gets none. Timing decides only what is drafted, never what is sampled.

Drafts follow from a step's tokens, and where the next span starts follows from how many held. So
an engine that plans ahead has two ways to use them, and `StepResult.holds_plans` chooses: every
plan waits for the step before, or only the requests with drafts skip a plan.
"""

from collections.abc import Mapping, Sequence

from tokenmill.messages.request import RequestId
from tokenmill.messages.step import StepPlan, StepResult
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
_HOST_SHARE = 0.1
"""How much longer a step is assumed to take if it is not planned ahead."""
_GAIN_DECAY = 0.8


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
        self._holds_plans = True

    def follow(self, plan: StepPlan) -> list[Context]:
        """Returns the context of each span."""
        for request_id in plan.releases:
            del self._contexts[request_id]
            self._proposer.release(request_id)
        for request, output, *_ in plan.admissions:
            self._contexts[request.id] = Context(request, [*request.prompt, *output])
        ids = [*plan.spans.request_ids, *(span.request_id for span in plan.spans.others)]
        return [self._contexts[request_id] for request_id in ids]

    def add_drafts(
        self,
        plan: StepPlan,
        contexts: Sequence[Context],
        result: StepResult,
        seconds: float,
        is_overtaken: bool = False,
    ) -> None:
        """Learn from a step that took `seconds`, and draft for the sequences that continue.

        A step is overtaken if a later one has begun.
        """
        self._costs.record(plan.spans.num_tokens, seconds)
        self._probe_seconds += _PROBE_SHARE * seconds
        continuing = []
        for context, token_ids in zip(contexts, result.token_ids, strict=True):
            if token_ids and self._contexts.get(context.request.id) is context:
                self._learn(context, token_ids)
                stops = context.request.stop_token_ids
                if _tokens_left(context) > 1 and stops.isdisjoint(token_ids):
                    continuing.append(context)
        if continuing and is_overtaken and self._proposer.runs_on_device:
            self._holds_plans = self._would_propose(continuing, len(contexts))
        elif continuing:
            drafts, gains = self._draft(continuing, len(contexts))
            if self._proposer.runs_on_device:
                self._holds_plans = any(context.proposals for context in continuing)
            else:
                self._holds_plans = _waiting_gains_more(continuing, gains)
            least = 1 if is_overtaken and not self._holds_plans else 0  # To repay a skipped plan.
            result.drafts = {id_: tuple(d) for id_, d in drafts.items() if gains[id_] > least}
        result.holds_plans = self._holds_plans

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

    def _draft(
        self, contexts: list[Context], num_spans: int
    ) -> tuple[dict[RequestId, list[int]], dict[RequestId, float]]:
        """Lengthen the drafts a position at a time, while that raises the tokens per second.

        Each comes with the number of its tokens that are expected to hold.
        """
        proposer, costs, rates = self._proposer, self._costs, self._acceptance.rates
        drafts: dict[RequestId, list[int]] = {}
        gains: dict[RequestId, float] = {}
        reach = dict.fromkeys(contexts, 1.0)
        num_tokens, expected, drafting = num_spans, float(num_spans), 0.0
        for depth in range(self._max_drafts):
            rate = expected / (costs(num_tokens) + drafting)
            price = self._price(rate, num_tokens, len(reach))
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
                    gains[context.request.id] = gains.get(context.request.id, 0.0) + chance
                    num_tokens, expected = num_tokens + 1, expected + chance
                    stops = context.request.stop_token_ids
                    if depth + 2 < _tokens_left(context) and proposal.token not in stops:
                        reach[context] = chance
            if not reach or costs.is_untried(num_tokens):
                break
        return drafts, gains

    def _price(self, rate: float, num_tokens: int, count: int) -> float:
        """What each of `count` more tokens in a step costs, in tokens at this rate."""
        costs, longer = self._costs, num_tokens + count
        price = rate * (costs(longer) - costs(num_tokens)) / count
        # An unmeasured step size counts at half its cost, and drafting stops at that size.
        return max(price / 2 if costs.is_untried(longer) else price, _MIN_PRICE)

    def _would_propose(self, contexts: list[Context], num_spans: int) -> bool:
        rate = num_spans / self._costs(num_spans)
        price = self._price(rate, num_spans, len(contexts))
        is_worth_it = bool(self._worth_proposing(dict.fromkeys(contexts, 1.0), rate, price))
        return is_worth_it or self._cheapest_probe(contexts)[1] <= self._probe_seconds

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
        cheapest, cost = self._cheapest_probe(contexts)
        if cost > self._probe_seconds:
            return []
        self._probe_seconds = min(self._probe_seconds - cost, cost)
        return [cheapest]

    def _cheapest_probe(self, contexts: Sequence[Context]) -> tuple[Context, float]:
        cheapest = min(contexts, key=self._proposer.catch_up_cost)
        return cheapest, self._proposer.round_cost(1) + self._proposer.catch_up_cost(cheapest)


def _waiting_gains_more(contexts: Sequence[Context], gains: Mapping[RequestId, float]) -> bool:
    """Compares the tokens per step if every plan waits, and if drafts cost their request a plan."""
    waiting = skipping = 0.0
    for context in contexts:
        context.gain += (1 - _GAIN_DECAY) * (gains.get(context.request.id, 0.0) - context.gain)
        waiting += 1 + context.gain
        skipping += max(1, (1 + context.gain) / 2)
    return waiting > (1 + _HOST_SHARE) * skipping


def _tokens_left(context: Context) -> int:
    return len(context.request.prompt) + context.request.max_tokens - len(context.tokens)
