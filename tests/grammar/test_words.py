import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.constraints import allowed
from tokenmill.grammar.constraint import ConstraintError, Intersection, mask_of
from tokenmill.grammar.words import AllowedTokens, BadWords

TOKENS = st.sampled_from([0, 31, 32, 39])


def test_a_mask_has_one_bit_per_token():
    assert mask_of([0, 31, 33], 40).tolist() == [0x8000_0001, 0b10]
    assert mask_of([], 64).tolist() == [0, 0]


@given(st.lists(st.lists(TOKENS, min_size=1, max_size=3)), st.lists(TOKENS), st.lists(TOKENS))
def test_bad_words_forbid_the_tokens_that_complete_them(words, reply, drafts):
    constraint = BadWords(words, 40)
    for token_id in reply:
        constraint.advance(token_id)
    fork = constraint.fork()
    for token_id in drafts:
        fork.advance(token_id)
    expected = [t for t in range(40) if not any([*reply, t][-len(w) :] == w for w in words)]
    assert allowed(constraint).tolist() == expected


def test_an_intersection_names_its_parts_at_a_dead_end():
    words = BadWords([[1, 1], [1, 2], [3]], 40)
    both = Intersection([("allowed", AllowedTokens([1, 2, 3], 40)), ("bad", words)])
    assert allowed(both).tolist() == [1, 2]
    fork = both.fork()
    fork.advance(1)
    with pytest.raises(ConstraintError, match="allowed and bad"):
        fork.mask()
    assert allowed(both).tolist() == [1, 2]
