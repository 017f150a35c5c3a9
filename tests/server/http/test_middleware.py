import asyncio

from tokenmill.server.http.middleware import PacedStarts


def test_a_burst_starts_in_order_over_several_turns_and_none_waits_for_anothers_end():
    async def main():
        started, counts, may_end = [], set(), asyncio.Event()

        async def app(scope, receive, send):
            started.append(scope)
            await may_end.wait()

        paced = PacedStarts(app)
        tasks = [asyncio.create_task(paced(number, None, None)) for number in range(100)]
        for _ in range(20):
            await asyncio.sleep(0)
            counts.add(len(started))
        assert started == list(range(100))
        assert counts == {32, 64, 96, 100}
        may_end.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())
