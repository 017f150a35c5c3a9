"""Starts this package's modules as child processes, without running any of the user's code."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

from tokenmill.errors import EngineStoppedError

_POLL_SECONDS = 0.5


def start_child(
    module: str, inherited: socket.socket, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """The child leads its own process group, so a terminal's Ctrl-C reaches only this process."""
    path = os.pathsep.join(str(entry) or os.curdir for entry in sys.path)
    descriptor = inherited.fileno()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(os.getpid()), str(descriptor)],
        stdin=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": path, **environment},
        pass_fds=[descriptor],
        process_group=0,
    )


def attach_to_parent(orphaned: Callable[[], object]) -> socket.socket:
    """In the child: take the inherited socket, and have `orphaned` called if the parent dies.

    A closed link shows that sooner, but the link may not exist yet, or a fork may keep it open.
    """
    parent, descriptor = map(int, sys.argv[1:3])
    watch_parent(parent, orphaned)
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def watch_parent(parent: int, orphaned: Callable[[], object]) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        orphaned()

    threading.Thread(target=watch, name="tokenmill-parent", daemon=True).start()


def check_not_forked(owner: int, what: str) -> None:
    """A child of `fork` has none of its parent's threads, and would wait for them forever."""
    if os.getpid() != owner:
        raise EngineStoppedError(
            f"{what} cannot be used after fork: it was made in process {owner}, and its threads "
            f"do not exist in process {os.getpid()}; make it after the fork, or start processes "
            "with 'spawn'"
        )


def describe_exit(child: subprocess.Popen[bytes]) -> str:
    try:
        status = child.wait(2)
    except subprocess.TimeoutExpired:
        return "stopped answering"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which is also how the kernel frees memory"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
