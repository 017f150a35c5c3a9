import itertools
from collections import defaultdict

import numpy as np

from outside import calls
from tokenmill.connectors.connector import StoreConnector
from tokenmill.connectors.store import StoreSettings
from tokenmill.messages.transfer import KVConnectorOutput

_BUCKETS = defaultdict(dict)


def _bucket(config):
    return _BUCKETS[config.kv_connector_extra_config["bucket"]]


def store_connector(config):
    return StoreConnector(config, StoreSettings(), lambda entry_bytes: DictStore(_bucket(config)))


class DictStore:
    name = "a dictionary"

    def __init__(self, entries):
        self._entries = entries

    def get(self, keys):
        for key in itertools.takewhile(self._entries.__contains__, keys):
            calls["loaded"] += 1
            yield self._entries[key]

    def put(self, entries):
        for key, entry in entries:
            calls["saved"] += 1
            self._entries[key] = entry

    def check(self):
        pass

    def close(self):
        calls["connector closed"] += 1


class BareConnector:
    def __init__(self, config):
        self._entries = _bucket(config)

    def scheduler_side(self):
        return BareScheduler()

    def worker_side(self, blocks, block_bytes, namespace):
        return BareWorker(self._entries, blocks, block_bytes, namespace)


class BareScheduler:
    holds_replies = False

    def should_load(self, num_tokens):
        return True

    def should_save(self, num_tokens):
        return True


class BareWorker:
    def __init__(self, entries, blocks, block_bytes, namespace):
        self._entries, self._blocks = entries, blocks
        self._block_bytes, self._namespace = block_bytes, namespace
        self._finished, self._failed = [], []

    def start(self, transfers):
        for id_, direction, blocks, hashes in transfers:
            keys = [self._namespace + block_hash for block_hash in hashes]
            count = (self._save if direction == "save" else self._load)(blocks, keys)
            if count == len(blocks):
                self._finished.append(id_)
            else:
                self._failed.append((id_, count))

    def poll(self, timeout):
        report = KVConnectorOutput(tuple(self._finished), tuple(self._failed))
        self.reset()
        return report

    def reset(self):
        self._finished, self._failed = [], []

    def close(self):
        calls["connector closed"] += 1

    def _save(self, blocks, keys):
        data = self._blocks.read_blocks(blocks)
        assert (data.dtype, data.shape) == (np.uint8, (len(blocks), self._block_bytes))
        self._entries.update(zip(keys, data, strict=True))
        calls["saved"] += len(keys)
        return len(keys)

    def _load(self, blocks, keys):
        rows = [self._entries[key] for key in itertools.takewhile(self._entries.__contains__, keys)]
        if rows:
            self._blocks.write_blocks(blocks[: len(rows)], np.stack(rows))
        calls["loaded"] += len(rows)
        return len(rows)
