"""`distributed_executor_backend="ray"`: workers as actors, wherever a cluster has room.

Ray's driver is a child process, `ray_driver`. Ray takes its settings from the environment, and
replaces signal handlers and hooks; none of that should happen to the user's process.
"""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.backends.backend import Platform
from tokenmill.errors import ConfigError, EngineStoppedError, TokenmillError
from tokenmill.executor.children import describe_exit, start_child
from tokenmill.executor.links import Link
from tokenmill.executor.placement import Endpoint, Process
from tokenmill.executor.protocol import Failed, Logged

TIMEOUT_VARIABLE = "TOKENMILL_RAY_PLACEMENT_SECONDS"
_STOP_SECONDS = 8


@dataclass(frozen=True)
class PlacementRequest:
    """The workers that the driver must place. It answers with a list of `Endpoint`s."""

    address: str | None
    """The address of the cluster to join. None starts a private cluster."""
    runtime_env: Mapping[str, object]
    count: int
    device_resource: str | None
    num_threads: int | None
    timeout: float
    key: bytes


@dataclass(frozen=True)
class Respawn:
    """Asks the driver to replace one actor, in its bundle. It answers with a list of one."""

    index: int


def start_processes(
    count: int, platform: Platform, key: bytes, num_threads: int | None
) -> Iterator[Process]:
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "distributed_executor_backend='ray' needs Ray: pip install 'tokenmill[ray]'"
        )
    resource = None if platform.visible_devices is None else platform.ray_resource
    driver = _Driver(
        PlacementRequest(*_find_cluster(), count, resource, num_threads, _placement_timeout(), key)
    )
    try:
        endpoints = driver.await_endpoints()
    except BaseException:
        driver.stop()
        raise
    for index, endpoint in enumerate(endpoints):
        yield _Actor(endpoint, driver, index)


def local_settings() -> dict[str, str]:
    """The environment of a cluster that only this engine can reach."""
    return {
        # Despite its name it works on Linux too: every part of Ray then binds to loopback.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray runs whatever a client sends, and other users of this host can reach loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Workers would yield to every other program, and be killed if one fills the memory.
        "RAY_worker_niceness": "0",
        "RAY_memory_monitor_refresh_ms": "0",
    }


def _find_cluster() -> tuple[str | None, Mapping[str, object]]:
    """This process's own connection, or else the cluster that `ray.init()` would join."""
    if "ray" in sys.modules:
        import ray

        if ray.is_initialized():
            context = ray.get_runtime_context()
            return context.gcs_address, dict(context.runtime_env)
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address, {}
    linux_tmpdir = os.environ.get("TMPDIR") if sys.platform == "linux" else None
    folder = os.environ.get("RAY_TMPDIR") or linux_tmpdir or "/tmp"
    # Not "auto", with which Ray prefers any cluster that runs here, even another engine's own.
    with contextlib.suppress(OSError):
        return Path(folder, "ray/ray_current_cluster").read_text().strip() or None, {}
    return None, {}


def _placement_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "120"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise ConfigError(f"{TIMEOUT_VARIABLE} must be a positive number, got {text!r}")


class _Driver:
    """Holds the placement group and the actors of all replicas, until the last is released."""

    def __init__(self, request: PlacementRequest) -> None:
        environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": request.address or "local"}
        if request.address is None:
            environment |= local_settings()
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = start_child("tokenmill.executor.ray_driver", theirs, environment)
        self._link = Link(ours)
        self._link.send(request)
        self._num_actors = request.count
        self._counting, self._asking = threading.Lock(), threading.Lock()

    def await_endpoints(self) -> list[Endpoint]:
        while isinstance(answer := self._link.receive(), Logged):
            logging.getLogger(answer.logger).log(answer.level, "%s", answer.text)
        match answer:
            case list():
                return answer
            case Failed(TokenmillError() as error):
                raise error
            case Failed(cause):
                raise ConfigError(f"Ray could not start the workers: {cause}")
        raise EngineStoppedError(f"Ray's driver {describe_exit(self._child)}")

    def respawn(self, index: int) -> Endpoint:
        with self._asking:
            self._link.send(Respawn(index))
            (endpoint,) = self.await_endpoints()
        with self._counting:
            if not self._num_actors:
                raise EngineStoppedError("Ray's driver has ended with the last worker")
            self._num_actors += 1
        return endpoint

    def release(self) -> None:
        with self._counting:
            self._num_actors -= 1
            if self._num_actors == 0:
                self.stop()

    def stop(self) -> None:
        self._link.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_STOP_SECONDS)
        # Even if the driver has exited: if it was killed, Ray's agents are still running.
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The latter on macOS.
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()


@dataclass(frozen=True)
class _Actor:
    endpoint: Endpoint
    driver: _Driver
    index: int

    def exit_reason(self) -> str:
        return "has died, or its node has; Ray's logs on that node may say why"

    def stop(self) -> None:
        self.driver.release()  # The actor itself ends with its link.

    def respawn(self) -> "_Actor":
        return _Actor(self.driver.respawn(self.index), self.driver, self.index)
