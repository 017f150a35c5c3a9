import itertools
import random
import re

import pytest

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.patterns.search import combined_pattern, enforceable_patterns, is_found
from tokenmill.grammar.work import bounded_work

TEXTS = ["".join(t) for size in range(5) for t in itertools.product("ab.", repeat=size)]


@pytest.fixture(autouse=True)
def work():
    with bounded_work():
        yield


def matching(*patterns):
    """By Python's engine, which spells code points in another way than Rust's."""
    spelled = [re.sub(r"\\x\{(\w+)}", lambda m: f"\\U{m[1]:0>8}", each) for each in patterns]
    return {text for text in TEXTS if all(re.search(each, text) for each in spelled)}


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", r"\.", ".", "[^a]", "[ab]", "a", "b", "^", "$"])
    form = rng.choice(
        ["{}{}"] * 4 + ["^{}{}", "(?:{}|{})", "(?={}){}", "(?!{}){}", "({})*{}", "{}({}){{1,2}}"]
    )
    return form.format(random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth)))


def test_patterns_and_their_opposites_agree_with_pythons_engine():
    rng, rewritten = random.Random(0), 0
    for _ in range(40):
        pattern = random_pattern(rng, 3)
        assert matching(*enforceable_patterns(pattern)) == matching(pattern), pattern
        opposite = combined_pattern((), (pattern,))
        assert (matching(opposite) if opposite else set()) == {*TEXTS} - matching(pattern), pattern
        rewritten += enforceable_patterns(pattern) != (pattern,)
    assert rewritten > 12


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+\_\/\'$", ["a-._/'"], ["a,_/'"]),
        (r"^{a}[[]x{,2}$", ["{a}[x{,2}"], ["a[x"]),
        (r"^(?<name>[^])\u00e9\ud83d\ude00$", ["\né😀"], ["é😀"]),
        (r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,200}$", ["Passw0rd"], ["password1", "Pass w0rd", "P0"]),
        (r"^((?!--).)*$", ["", "a-b-"], ["a--b"]),
        (r"(?i)^\p{L}$", ["É"], ["1"]),
    ],
)
def test_spellings(pattern, good, bad):
    assert [text for text in good + bad if is_found(pattern, text)] == good


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)\1", r"\1 is not supported"),
        (r"(?<=a)b", "(?<= is not supported"),
        ("(a", "unclosed group"),
        ("a)", "not open"),
        ("[b-a]", "out of order"),
        ("[a", "ends too early"),
        ("^a(?!.{700}b).*", "too complex"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(pattern, cause):
    with pytest.raises(ConstraintError, match=f"the pattern .*{re.escape(cause)}"):
        enforceable_patterns(pattern)
