"""A server's time and memory as its queue grows: `python -m benchmarks.queue_length --help`.

The model is a toy, so that all that is measured is the work around it, where a cost that grows
with the queue would be.
"""

import asyncio
import json
import random
import sys
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from cyclopts import App

from benchmarks.serving import Server, serving, toy_model
from tokenmill.errors import TokenmillError
from tokenmill.server.process.listener import allow_many_connections

PROMPT_TOKENS, REPLY_TOKENS = 32, 8
NOISE = 1.25
"""How much dearer a sequence may be in the long queue, before that is a failure."""

app = App(name="python -m benchmarks.queue_length", version_flags=())


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    bytes: float
    longest_queue: float


@app.default
def compare(*, usual: int = 400, prompts_per_request: int = 1) -> None:
    """Send `usual` requests at once, and then to a new server ten times as many.

    Exits with status 1 if CPU time or memory grows faster than the work.
    """
    allow_many_connections()
    costs = []
    print("sequences  longest queue  seconds  CPU seconds  added MiB")
    with toy_model() as folder:
        for requests in (usual, 10 * usual):
            sequences = requests * prompts_per_request
            with serving(
                folder,
                *("--load-format=dummy", "--num-threads=1", "--max-num-seqs=16"),
                *("--kv-cache-memory-bytes=2M", f"--max-num-queued-reqs={max(sequences, 64)}"),
            ) as server:
                # One request, since the memory that many had freed would hide that of later ones.
                asyncio.run(burst(server, 1, 16))
                costs.append(cost := asyncio.run(burst(server, requests, prompts_per_request)))
            print(
                f"{sequences:9}  {cost.longest_queue:13.0f}  {cost.seconds:7.2f}  "
                f"{cost.cpu_seconds:11.2f}  {cost.bytes / 2**20:9.1f}"
            )
    short, long = costs
    ratios = long.cpu_seconds / short.cpu_seconds, long.bytes / max(short.bytes, 1)
    print("Ten times the work takes {:.1f} times the CPU and {:.1f} the memory".format(*ratios))
    sys.exit(max(ratios) > 10 * NOISE)


async def burst(server: Server, requests: int, prompts: int) -> Cost:
    """Each request has a connection of its own."""
    rng, address = random.Random(requests), urlsplit(server.url)

    async def send(body: bytes) -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        reply = await reader.read()
        writer.close()
        if b'"completion_tokens":%d,' % (prompts * REPLY_TOKENS) not in reply:
            raise TokenmillError(f"a request got {reply[:500]!r}")

    def draw() -> bytes:
        ids = [rng.choices(range(1000, 9000), k=PROMPT_TOKENS) for _ in range(prompts)]
        body = {"prompt": ids, "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
        return json.dumps(body).encode()

    bodies = [draw() for _ in range(requests)]
    readings, start = [server.metrics()], time.monotonic()
    sending = asyncio.gather(*map(send, bodies))
    while not sending.done():
        await asyncio.wait([sending], timeout=0.1)
        readings.append(await asyncio.to_thread(server.metrics))
    await sending

    def rise(name: str) -> float:
        return max(reading[name] for reading in readings) - readings[0][name]

    return Cost(
        time.monotonic() - start,
        rise("process_cpu_seconds_total"),
        rise("process_resident_memory_bytes"),
        rise("num_requests_waiting"),
    )


if __name__ == "__main__":
    app()
