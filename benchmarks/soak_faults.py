"""Kills and stops the replicas of the soak's server, one at a time."""

import asyncio
import itertools
import os
import re
import signal
from collections import Counter

from benchmarks.serving import Server

_STOP_SECONDS = 5


async def harm_replicas(server: Server, replicas: int, pause: float, done: Counter[str]) -> None:
    """It goes on until it is cancelled, and counts in `done` what it has done."""
    for turn in itertools.count():
        await asyncio.sleep(pause)
        if (await asyncio.to_thread(server.metrics))["tokenmill:replicas"] < replicas:
            continue
        pattern = rf"Starting the worker of replica {turn // 2 % replicas} \(pid (\d+)"
        pid = int(re.findall(pattern, server.log.read_text())[-1])
        done["stops" if turn % 2 else "kills"] += 1
        os.kill(pid, signal.SIGSTOP if turn % 2 else signal.SIGKILL)
        if turn % 2:
            try:
                await asyncio.sleep(_STOP_SECONDS)
            finally:
                os.kill(pid, signal.SIGCONT)
