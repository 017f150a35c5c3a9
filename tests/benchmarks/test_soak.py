"""The soak is worth only as much as its judge, so each kind of violation is put before it."""

import json

import httpx
import pytest

from benchmarks.soak import check_memory
from benchmarks.soak_traffic import Request, content_of, fault_of

ERROR = json.dumps({"error": {"message": "no"}})


def stream(*choices, end="data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps({'id': str(c), 'choices': [c]})}\n\n" for c in choices) + end


def piece(text, *logprobs, index=0):
    return {"index": index, "text": text, "logprobs": {"token_logprobs": logprobs}}


@pytest.mark.parametrize(
    ("kind", "status", "headers", "text", "is_fault"),
    [
        ("chat", 200, {}, stream(piece("a")), False),
        ("chat", 200, {}, stream(piece("a"), end=""), True),
        ("chat", 200, {}, f"data: {ERROR}\n\ndata: [DONE]\n\n", True),
        ("chat", 503, {"retry-after": "1"}, ERROR, False),
        ("chat", 503, {}, ERROR, True),
        ("chat", 500, {}, "Internal Server Error", True),
        ("chat", 400, {}, ERROR, True),
        ("bad", 400, {}, ERROR, False),
        ("bad", 200, {}, stream(piece("a")), True),
    ],
)
def test_what_is_an_answer_or_a_clean_refusal(kind, status, headers, text, is_fault):
    request = Request(kind, "/v1/completions", {"stream": True})
    assert bool(fault_of(request, httpx.Response(status, headers=headers), text)) == is_fault


def test_replies_are_compared_by_what_they_say_and_not_by_their_chunks():
    other = piece("x", -3.0, index=1)
    whole = content_of(stream(piece("ab", -1.0, -2.0), other))
    assert content_of(stream(piece("a", -1.0), other, piece("b", -2.0))) == whole
    assert content_of(stream(piece("ab", -1.0, -2.0000001), other)) != whole
    assert content_of(stream(piece("ab", -1.0, -2.0), other | {"index": 0})) != whole


def test_keep_alive_events_are_no_part_of_a_reply():
    waiting = 'data: {"type": "response.in_progress", "response": {"top_p": 1}}\n\n'
    done = 'data: {"type": "response.completed", "response": {"top_p": 1}}\n\n'
    assert content_of(3 * waiting + done) == content_of(waiting + done) != content_of(waiting)


def test_memory_may_not_grow_even_for_a_while():
    assert not list(check_memory([100, 104, 99]))
    assert list(check_memory([100, 106, 100]))
    assert list(check_memory([]))
