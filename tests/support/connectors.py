"""A worker's cache with a connector on it, and a real Redis server on loopback."""

import shutil
import socket
import subprocess
from hashlib import sha256

import numpy as np
import pytest

from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.registry import make_connector
from tokenmill.messages.transfer import Transfer

BLOCK_BYTES = 1000
ENTRY_BYTES = 1080
PATIENT = {"timeout": 120}
"""So that a loaded machine is not taken for a hanging store."""


def transfer_config(kind, role="kv_both", **settings):
    return {"kv_connector": kind, "kv_role": role, "kv_connector_extra_config": PATIENT | settings}


def block_hash(name):
    return sha256(str(name).encode()).digest()


def contents(names):
    rows = [np.random.default_rng(name).bytes(BLOCK_BYTES) for name in names]
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, BLOCK_BYTES)


class Cache:
    """Blocks are named by integers, which decide their hashes and contents."""

    def __init__(self, connector, namespace=b"model"):
        if isinstance(connector, dict):
            connector = make_connector(KVTransferConfig(**connector))
        self.memory = np.zeros((256, BLOCK_BYTES), np.uint8)
        self.side = connector.worker_side(self, BLOCK_BYTES, namespace)
        self._num_started = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.side.close()

    def read_blocks(self, blocks):
        return self.memory[list(blocks)]

    def write_blocks(self, blocks, data):
        self.memory[list(blocks)] = data

    def start(self, direction, names):
        self._num_started += 1
        self.memory[:] = 0
        if direction == "save":
            self.memory[: len(names)] = contents(names)
        blocks, hashes = tuple(range(len(names))), tuple(map(block_hash, names))
        self.side.start([Transfer(self._num_started, direction, blocks, hashes)])
        self.memory[:] = 0  # saved blocks may be reused at once
        return self._num_started

    def move(self, direction, names):
        """How many blocks were moved."""
        id_ = self.start(direction, names)
        finished, failed = self.side.poll(200)
        assert [*finished, *dict(failed)] == [id_]
        return len(names) if finished else failed[0][1]

    def save(self, names):
        return self.move("save", names)

    def load(self, names):
        count = self.move("load", names)
        assert (self.memory[:count] == contents(names[:count])).all()
        assert not self.memory[count:].any()
        return count


class RedisServer:
    def __init__(self, folder, *options):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not program:
            pytest.skip("needs redis-server or valkey-server on the PATH")
        # Bound for as long as this object lives, so that no one else gets the port while the
        # server is down. It never listens, which lets the server bind too.
        self._claim = socket.socket()
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._claim.bind(("127.0.0.1", 0))
        self.port = self._claim.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), *options]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._claim.close()

    def start(self):
        from tests.support.server import wait_until  # too heavy for the tests' own writers

        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._accepts)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        import redis

        return redis.Redis("127.0.0.1", self.port)

    def _accepts(self):
        assert self.process.poll() is None, "the server has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
