import asyncio
import json

import pytest
from fastapi import APIRouter, Depends
from pydantic import BaseModel

from tests.support.server import HeldEngine
from tokenmill.server.http.transport import EventTemplate, JsonRoute, event, while_connected

TEXT = 'A "quote", a \\ and\na line; é, 你好 and \x01.'


@pytest.mark.parametrize("text", [TEXT, "", "%s {0}", '","other":"'])
def test_a_template_gives_the_bytes_of_the_whole_event(text):
    def describe(text):
        return {"id": "", "delta": {"one": text, "other": text}, "last": None}

    assert EventTemplate(describe).fill(text) == event(describe(text))


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_chunks_from_templates_are_those_built_whole(server, monkeypatch, path):
    """Usage in every chunk rules templates out, and changes nothing else."""
    filled, fill = [], EventTemplate.fill
    monkeypatch.setattr(EventTemplate, "fill", lambda *args: filled.append(args) or fill(*args))
    body = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in path else {"prompt": "a"}
    body |= {"n": 2, "max_tokens": 64, "request_id": TEXT, "stream": True}

    def chunks(**options):
        with server.saying(TEXT), HeldEngine() as held:
            connection = server.send(path, **body, stream_options=options)
            held.step_until(lambda: len(held.outputs) > 4)
        lines = connection.getresponse().read().decode().split("\n\n")
        connection.close()
        assert lines[-2:] == ["data: [DONE]", ""]
        texts, shapes = ["", ""], set()
        for chunk in (json.loads(line.removeprefix("data: ")) for line in lines[:-2]):
            for choice in chunk["choices"]:
                holder, key = (choice["delta"], "content") if "chat" in path else (choice, "text")
                texts[choice["index"]] += holder.pop(key, "")
                chunk.pop("usage", None)
                shapes.add(json.dumps(chunk | {"created": 0}))
        return texts, shapes

    whole = chunks(include_usage=True, continuous_usage_stats=True)
    assert whole[0] == [TEXT, TEXT]
    assert not filled
    assert chunks() == whole
    assert filled


def test_a_json_route_refuses_what_it_would_not_run():
    async def plain(body: BaseModel): ...

    async def with_query(body: BaseModel, limit: int): ...

    post = APIRouter(route_class=JsonRoute).post
    with pytest.raises(TypeError, match="/a would not run its `dependencies`"):
        post("/a", dependencies=[Depends(lambda: None)])(plain)
    with pytest.raises(TypeError, match=r"cannot supply a parameter of type .*int"):
        post("/b")(with_query)


@pytest.mark.parametrize("who", ["client", "caller"])
def test_work_has_ended_by_the_time_that_it_is_given_up(who):
    async def main():
        began, left, ended = asyncio.Event(), asyncio.Event(), []

        async def work():
            try:
                began.set()
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                ended.append(True)

        async def receive():
            await left.wait()
            return {"type": "http.disconnect"}

        task = asyncio.create_task(while_connected(work(), receive))
        await began.wait()
        left.set() if who == "client" else task.cancel()
        await asyncio.wait([task])
        assert ended
        assert task.cancelled() if who == "caller" else task.result() is None
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
