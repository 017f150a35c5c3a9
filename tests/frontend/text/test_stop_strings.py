from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.frontend.text.stop_strings import StopScanner


def by_definition(pieces, stops, unarmed, keep_stop):
    text = "".join(pieces)
    for end in range(len("".join(pieces[:unarmed])) + 1, len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@settings(deadline=None, derandomize=True, max_examples=600, database=None)
@given(
    st.lists(st.text("abc", max_size=4), max_size=10),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    st.integers(0, 4),
    st.booleans(),
)
def test_the_text_shown_is_all_that_precedes_the_first_stop(pieces, stops, unarmed, keep_stop):
    scanner = StopScanner(stops, keep_stop=keep_stop, may_cut=lambda _: True)
    shown, stop = "", None
    for index, piece in enumerate(pieces):
        text, stop = scanner.push(piece, armed=index >= unarmed)
        shown += text
        if stop:
            break
    assert (shown + scanner.held, stop) == by_definition(pieces, stops, unarmed, keep_stop)


def test_text_is_held_only_while_it_may_begin_a_stop():
    scanner = StopScanner(["END"], keep_stop=False, may_cut=lambda _: True)
    shown = [scanner.push(piece)[0] for piece in ["the E", "N", "TRY", " E", "ND."]]
    assert shown == ["the ", "", "ENTRY", " ", ""]
