"""Run as a program: a Ray cluster of two one-core nodes on loopback, until stdin closes."""

import sys

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from tokenmill.executor.ray_driver import disable_api_server


def start_node(**options):
    params = RayParams(
        num_cpus=1,
        num_gpus=1,  # Ray takes our word for it.
        resources={"TPU": 0},
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **options,
    )
    disable_api_server()
    return Node(params, head=not options)


if __name__ == "__main__":
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    head = start_node()
    other = start_node(gcs_address=head.gcs_address)
    print(head.gcs_address, flush=True)
    sys.stdin.read()
