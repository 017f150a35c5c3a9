"""The stored form of one worker's share of one block. docs/connectors.md specifies it.

Stored entries outlive releases. A change to the layout or to the key needs a new `VERSION`, which
gives every entry a new name, so that two releases can share a store.
"""

import struct
from hashlib import sha256
from typing import NewType

from tokenmill.messages.transfer import BlockHash

Key = NewType("Key", bytes)

MAGIC = b"TMILLKV\n"
VERSION = 1
_HEADER_FIELDS = struct.Struct("<8sII32s")  # magic, version, payload length, key
HEADER_BYTES = _HEADER_FIELDS.size + sha256().digest_size


def entry_key(namespace: bytes, block_hash: BlockHash) -> Key:
    lead = struct.pack("<8sII", MAGIC, VERSION, len(namespace))
    return Key(sha256(lead + namespace + block_hash).digest())


def encode_entry(key: Key, payload: memoryview) -> bytes:
    return _header(key, payload) + payload


def decode_entry(key: Key, entry: bytes, payload_bytes: int) -> memoryview | None:
    """The payload, or None unless `entry` is exactly what `encode_entry` gives for this key."""
    payload = memoryview(entry)[HEADER_BYTES:]
    if len(payload) == payload_bytes and entry[:HEADER_BYTES] == _header(key, payload):
        return payload
    return None


def _header(key: Key, payload: memoryview) -> bytes:
    fields = _HEADER_FIELDS.pack(MAGIC, VERSION, payload.nbytes, key)
    checksum = sha256(fields)
    checksum.update(payload)
    return fields + checksum.digest()
