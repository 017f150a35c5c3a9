"""`distributed_executor_backend="mp"`: workers as children of this process, on loopback."""

import os
from collections.abc import Iterator, Sequence

from tokenmill.backends.backend import Platform
from tokenmill.errors import ConfigError
from tokenmill.executor.children import attach_to_parent, describe_exit, start_child
from tokenmill.executor.links import LOOPBACK, Address, listen_on
from tokenmill.executor.placement import Endpoint, Process
from tokenmill.executor.service import serve

_KEY_VARIABLE = "TOKENMILL_WORKER_KEY"


def start_processes(count: int, platform: Platform, key: bytes) -> Iterator[Process]:
    for device in _choose_devices(count, platform):
        yield _Child(device, key)


def _choose_devices(count: int, platform: Platform) -> Sequence[str | None]:
    if platform.visible_devices is None:
        return [None] * count
    if (present := platform.count_devices()) < count:
        raise ConfigError(
            f"the parallel sizes ask for {count} devices, but this host has {present}; "
            "distributed_executor_backend='ray' can use those of other hosts"
        )
    listed = os.environ.get(platform.visible_devices)
    names = listed.split(",") if listed else map(str, range(count))
    return [name.strip() for name in names][:count]


class _Child:
    def __init__(self, device: str | None, key: bytes) -> None:
        self._key = key
        with listen_on(LOOPBACK) as listener:
            self.endpoint = Endpoint(Address.of(listener), device)
            self._child = start_child(__name__, listener, {_KEY_VARIABLE: key.hex()})

    def exit_reason(self) -> str:
        return describe_exit(self._child)

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()

    def respawn(self) -> "_Child":
        return _Child(self.endpoint.device, self._key)


if __name__ == "__main__":
    serve(attach_to_parent(lambda: os._exit(0)), bytes.fromhex(os.environ.pop(_KEY_VARIABLE)))
