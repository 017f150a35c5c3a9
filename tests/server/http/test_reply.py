import asyncio
import json

from tokenmill.server.http.transport import json_response

BODY = {
    'a "key"': "é",
    "choices": [{"text": "a" * 2**16, "logprobs": [None, 0.5]}] * 20,
    "tokens": list(range(40_000)),
    "token_strs": ["a", None],
    "prompt_logprobs": [None, {"5": {"rank": 1}}],
    "data": [],
}


def test_a_large_reply_is_one_document_and_lets_others_run_while_it_is_encoded():
    messages, turns = [], 0

    async def send(message):
        messages.append(message)

    async def main():
        nonlocal turns
        replying = asyncio.create_task(json_response(BODY)({}, None, send))
        while not messages:
            turns += 1
            await asyncio.sleep(0)
        await replying

    asyncio.run(main())
    start, *chunks = messages
    data = b"".join(chunk["body"] for chunk in chunks)
    assert data == json.dumps(BODY, separators=(",", ":"), ensure_ascii=False).encode()
    assert dict(start["headers"]) == {
        b"content-type": b"application/json",
        b"content-length": b"%d" % len(data),
    }
    assert [chunk["more_body"] for chunk in chunks] == [True] * 5 + [False]
    assert turns >= 5
