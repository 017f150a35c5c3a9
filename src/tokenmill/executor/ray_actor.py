"""The Ray actor that runs a worker."""

import os
from collections.abc import Callable
from typing import NamedTuple

import ray

from tokenmill.config.machine import Machine
from tokenmill.executor.children import watch_parent
from tokenmill.executor.links import Address, listen_on
from tokenmill.executor.service import serve

_node_address: Callable[[], str] = ray.util.get_node_ip_address


class NodeInfo(NamedTuple):
    host_id: str
    ip: str
    device: str | None


class WorkerActor:
    """Ray only starts it. Plans and tensors take the same links as under `mp`."""

    def __init__(self) -> None:
        # When its node stops, Ray lets an actor finish the running call, and `serve` never returns.
        watch_parent(os.getppid(), lambda: os._exit(1))

    @ray.method
    def locate(self, resource: str | None) -> NodeInfo:
        context = ray.get_runtime_context()
        device = None if resource is None else str(context.get_accelerator_ids()[resource][0])
        return NodeInfo(Machine().identity(), _node_address(), device)

    @ray.method
    def listen(self, host: str) -> Address:
        self._listener = listen_on(host)
        return Address.of(self._listener)

    @ray.method
    def serve(self, key: bytes) -> None:
        serve(self._listener, key)
