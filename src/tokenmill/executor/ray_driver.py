"""The process that talks to Ray: it places the actors, and holds them while its parent lives."""

import functools
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType

import ray
from ray._private.node import Node
from ray._private.state import available_resources_per_node
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError, TokenmillError
from tokenmill.executor.children import attach_to_parent
from tokenmill.executor.links import LOOPBACK, Link
from tokenmill.executor.placement import Endpoint
from tokenmill.executor.protocol import Failed, Logged
from tokenmill.executor.ray_actor import WorkerActor
from tokenmill.executor.ray_cluster import TIMEOUT_VARIABLE, PlacementRequest, Respawn

_START_API_SERVER = "start_api_server"
_SHUTDOWN_SECONDS = 5
_QUIET_SECONDS = 10
_OBJECT_STORE_BYTES = 80 * 2**20
"""Close to Ray's minimum. Nothing of ours goes through it."""

_free_by_node: Callable[[], Mapping[str, Mapping[str, float]]] = available_resources_per_node


def main() -> None:
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def on_message(message: object = None) -> None:
        inbox.put(message)
        if not isinstance(message, Respawn):  # The parent has left.
            time.sleep(_SHUTDOWN_SECONDS)
            _kill_process_group()

    # Ray prints a long notice about every actor that exits, as all of ours do in the end.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    parent = Link(attach_to_parent(on_message))
    request = parent.receive()
    parent.listen(on_message)
    try:
        if isinstance(request, PlacementRequest):
            if request.address is None:
                _start_cluster(request)
            else:
                _join_cluster(request, parent)
            actors = _Actors(request, parent)
            parent.send(actors.spawn(range(request.count)))
            while isinstance(message := inbox.get(), Respawn):
                try:
                    parent.send(actors.spawn([message.index], request.timeout))
                except RayError as error:  # The other replicas' actors must live on.
                    parent.send(Failed(str(error)))
    except Exception as error:
        parent.send(Failed(error if isinstance(error, TokenmillError) else str(error)))
    finally:
        ray.shutdown()
        _kill_process_group()


def disable_api_server(node: type = Node) -> None:
    """Even with the dashboard and usage reports off, a head node starts a server that asks three
    clouds' metadata services where it runs. There is no switch, and nothing here needs it.

    So this process replaces the method, and starts no cluster unless a head is seen to call it.
    """
    start_head = getattr(node, "start_head_processes", None)
    calls = start_head.__code__.co_names if isinstance(start_head, FunctionType) else ()
    if _START_API_SERVER not in calls or not hasattr(node, _START_API_SERVER):
        raise ConfigError(
            f"tokenmill cannot start a private cluster with Ray {ray.__version__}, as it cannot "
            "leave out the server that probes cloud metadata. Install Ray 2.61, or set "
            "RAY_ADDRESS to join a cluster of your own"
        )
    setattr(node, _START_API_SERVER, lambda *_, **__: None)


def _kill_process_group() -> None:
    """Kill this process, and whatever is left of a cluster that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


def _join_cluster(request: PlacementRequest, parent: Link) -> None:
    seconds = max(request.timeout, _QUIET_SECONDS)
    error = ConfigError(
        f"the Ray cluster at {request.address} has not answered for {seconds:g} seconds "
        f"({TIMEOUT_VARIABLE}); RAY_ADDRESS=local starts a private one instead"
    )
    # Ray itself would try for a quarter of an hour.
    giving_up = threading.Timer(seconds, parent.send, [Failed(error)])
    giving_up.start()
    ray.init(
        request.address,
        runtime_env=dict(request.runtime_env) or None,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    giving_up.cancel()


def _start_cluster(request: PlacementRequest) -> None:
    disable_api_server()
    ray.init(
        "local",
        num_cpus=request.count,  # Ray starts an idle process for each.
        resources={"TPU": 0},  # Finding a TPU would make it ask Google's metadata service.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )


class _Actors:
    """One in each bundle of a placement group. An actor lives as long as its handle."""

    def __init__(self, request: PlacementRequest, parent: Link) -> None:
        self._request, resource = request, request.device_resource
        # Our own cluster has one nominal CPU for each worker, and they divide the host's cores.
        self._cpus = None if request.address is None else request.num_threads
        if request.address is not None and self._cpus is None and resource is None:
            self._cpus = _cpus_per_worker(request.count)
        self._bundle = {"CPU": float(self._cpus or 1)} | ({resource: 1.0} if resource else {})
        self._group = _reserve(self._bundle, request, parent)
        self._kill: dict[int, Callable[[], object]] = {}
        self._is_local = True

    def spawn(self, indices: Sequence[int], timeout: float | None = None) -> list[Endpoint]:
        """In place of any that are there."""
        bundle, actors = self._bundle, []
        for index in indices:
            if index in self._kill:
                self._kill[index]()
            actor = (
                ray.remote(WorkerActor)
                .options(
                    num_cpus=bundle["CPU"],
                    num_gpus=bundle.get("GPU", 0),
                    resources={name: 1 for name in bundle if name not in ("CPU", "GPU")},
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                )
                .remote()
            )
            actors.append(actor)
            assert isinstance(actor, ActorHandle)
            self._kill[index] = functools.partial(ray.kill, actor)
        resource = self._request.device_resource
        nodes = ray.get([actor.locate.remote(resource) for actor in actors], timeout=timeout)
        self._is_local &= {node.host_id for node in nodes} == {Machine().identity()}
        endpoints = []
        for actor, node in zip(actors, nodes, strict=True):
            address = ray.get(actor.listen.remote(LOOPBACK if self._is_local else node.ip))
            actor.serve.remote(self._request.key)
            endpoints.append(Endpoint(address, node.device, self._cpus))
        return endpoints


def _cpus_per_worker(count: int) -> int:
    """The most CPUs that each of `count` workers can have, with none across two nodes."""
    nodes = [int(free.get("CPU", 0)) for free in _free_by_node().values()]
    sizes = range(sum(nodes) // count, 1, -1)
    fitting = (n for n in sizes if sum(cpus // n for cpus in nodes) >= count)
    return next(fitting, 1)


def _reserve(bundle: dict[str, float], request: PlacementRequest, parent: Link) -> PlacementGroup:
    def shortage() -> str:
        free = ray.available_resources()
        asked = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
        there = " and ".join(f"{free.get(name, 0):g} {name}" for name in bundle)
        return f"{request.count} workers need {asked} each, and the Ray cluster has {there} free"

    resource = request.device_resource
    cannot_grow = request.address is None
    if cannot_grow and resource and ray.cluster_resources().get(resource, 0) < request.count:
        raise ConfigError(f"{shortage()}; set RAY_ADDRESS to join a larger one")
    group: PlacementGroup = placement_group([bundle] * request.count, strategy="PACK")
    if group.wait(min(_QUIET_SECONDS, request.timeout)):
        return group
    if request.timeout > _QUIET_SECONDS:
        parent.send(Logged("tokenmill.executor", logging.WARNING, f"Waiting: {shortage()}"))
        if group.wait(request.timeout - _QUIET_SECONDS):
            return group
    raise ConfigError(
        f"{shortage()}; gave up after {request.timeout:g} seconds ({TIMEOUT_VARIABLE})"
    )


if __name__ == "__main__":
    main()
