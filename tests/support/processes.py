"""What the operating system says about the processes that an engine starts."""

import contextlib
import ipaddress
import time

import psutil


def descendants(pid=None):
    """By age."""
    return sorted(psutil.Process(pid).children(recursive=True), key=_age)


@contextlib.contextmanager
def spawned():
    """A list that holds, after the block, the descendants that were started within it."""
    before, new = set(descendants()), []
    yield new
    new += [process for process in descendants() if process not in before]


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def assert_all_end(processes, seconds=10):
    assert processes
    try:
        wait_until(lambda: not any(map(is_running, processes)), seconds)
    finally:
        for process in filter(is_running, processes):
            process.kill()


def assert_only_loopback(processes):
    hosts = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("inet"):
                hosts |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert hosts
    assert all(ipaddress.ip_address(h.removeprefix("::ffff:")).is_loopback for h in hosts), hosts


def has_loaded(process, library):
    return any(library in region.path for region in process.memory_maps())


def _age(process):
    try:
        return process.create_time(), process.pid
    except psutil.NoSuchProcess:
        return 0, process.pid
