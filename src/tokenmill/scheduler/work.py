"""How long a span takes, estimated from the model's shape. No clock is read, so plans repeat.

The unit of work is one token at position 0. A later token costs more, since it attends to more.
"""

import math

from tokenmill.config.sections import SchedulerConfig

_CHUNK_MULTIPLE = 16
"""Shorter chunks would spend their time reading the KV cache, and others leave tiles part full."""
_OVERRUN = 1.25
"""How far a prompt may exceed its allowance if it then needs no further step."""
_PACED_SHARE = 8
_LEAST_PACED_WORK = 64
_WORK_PER_STREAM = 8


def work_of(config: SchedulerConfig, start: int, end: int) -> float:
    return (end - start) * (1 + config.position_cost * (start + end) / 2)


def chunk_end(config: SchedulerConfig, start: int, end: int, work: float) -> int:
    """How far towards `end` a span gets with about this much work."""
    if work_of(config, start, end) <= _OVERRUN * work:
        return end
    first = 1 + config.position_cost * start
    count = int(2 * work / (first + math.sqrt(first**2 + 2 * config.position_cost * work)))
    return min(end, start + max(_CHUNK_MULTIPLE, count - count % _CHUNK_MULTIPLE))


def prompt_budget(config: SchedulerConfig, num_streams: int) -> float:
    """The work that a step may spend on prompts, while so many replies wait for its end.

    A step of many streams is long anyway, so more fits beside them.
    """
    whole = config.limits.max_num_batched_tokens
    paced = max(whole / _PACED_SHARE, _LEAST_PACED_WORK, _WORK_PER_STREAM * num_streams)
    return min(whole, paced) if num_streams else whole
