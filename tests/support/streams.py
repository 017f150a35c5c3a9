"""For tests that read the streams of an `AsyncLLM`."""

import asyncio
import time

from tokenmill import RequestOutputKind, SamplingParams

PROMPT = "The mill stood by the river"
LONG = SamplingParams(max_tokens=2000, ignore_eos=True, output_kind=RequestOutputKind.DELTA)


async def collect(stream):
    return [output async for output in stream]


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.002)


def is_idle(served):
    stats = served.stats()
    return stats.num_free_blocks == stats.num_blocks and stats.num_running + stats.num_waiting == 0
