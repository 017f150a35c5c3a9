"""Host arithmetic for grids. Triton's own versions cost microseconds a call."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
