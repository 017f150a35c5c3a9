import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.messages.request import EngineRequest
from tokenmill.speculation.ngram import NgramProposer
from tokenmill.speculation.proposer import Context


def draft(proposer, context, count):
    context.proposals.clear()
    while len(context.proposals) < count and (proposal := proposer.propose([context])[0]):
        context.proposals.append(proposal)
    return bytes(proposal.token for proposal in context.proposals)


def context_of(tokens):
    return Context(EngineRequest(0, (0,), 1), tokens)


@pytest.mark.parametrize(
    ("text", "sizes", "expected"),
    [
        (b"abcdefg", range(1, 4), b""),
        (b"one two three; one", range(1, 4), b" two "),
        (b"xab1 yab2 zab", range(1, 3), b"2 zab"),
        (b"xab1 yab2 xab", range(1, 4), b"1 yab"),
        (b"xab1 yab2 zab", range(3, 5), b""),
        (b"--abab", range(2, 3), b"ababa"),
        (b"the cat sat. a cat ran. the cat", range(1, 3), b" sat."),
    ],
)
def test_what_followed_the_best_match_is_drafted(text, sizes, expected):
    assert draft(NgramProposer(sizes), context_of(list(text)), 5) == expected


@given(st.binary(min_size=1, max_size=60).map(lambda data: bytes(byte % 3 for byte in data)))
def test_a_guess_follows_the_longest_suffix_that_came_before(text):
    proposer, context = NgramProposer(range(2, 5)), context_of([])
    for end in range(1, len(text) + 1):
        context.tokens.append(text[end - 1])
        seen = text[:end]
        found = [n for n in (2, 3, 4) if n < end and seen[-n:] in seen[:-1]]
        proposal = draft(proposer, context, 1)
        assert bool(proposal) == bool(found)
        assert not found or seen[-max(found) :] + proposal in seen


def test_the_work_for_a_token_does_not_grow_with_the_text():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            items = super().__getitem__(index)
            self.reads += len(items) if isinstance(index, slice) else 1
            return items

    def reads_after(length):
        proposer, context = NgramProposer(range(1, 5)), context_of(Counted([1, 2, 3] * length))
        draft(proposer, context, 4)
        context.tokens.append(1)
        context.tokens.reads = 0
        draft(proposer, context, 4)
        return context.tokens.reads

    assert 0 < reads_after(10) == reads_after(10_000)
