from hashlib import sha256

from tokenmill.connectors.entry import decode_entry, encode_entry, entry_key

KEY = entry_key(b"model", bytes(32))
ENTRY = encode_entry(KEY, memoryview(b"payload"))


def test_the_format_is_the_documented_one():
    """Entries outlive releases: a change here needs a new version."""
    key = sha256(b"TMILLKV\n\1\0\0\0\5\0\0\0model" + bytes(32)).digest()
    preface = b"TMILLKV\n\1\0\0\0\7\0\0\0" + key
    assert key == KEY
    assert preface + sha256(preface + b"payload").digest() + b"payload" == ENTRY
    assert decode_entry(KEY, ENTRY, 7) == b"payload"


def test_every_flipped_bit_and_every_other_length_is_refused():
    for bit in range(8 * len(ENTRY)):
        flipped = (int.from_bytes(ENTRY) ^ 1 << bit).to_bytes(len(ENTRY))
        assert decode_entry(KEY, flipped, 7) is None
    assert all(decode_entry(KEY, ENTRY[:length], 7) is None for length in range(len(ENTRY)))
    assert decode_entry(KEY, ENTRY + b"\0", 7) is None


def test_a_sound_entry_of_another_key_size_or_version_is_refused():
    assert decode_entry(entry_key(b"other", bytes(32)), ENTRY, 7) is None
    assert decode_entry(KEY, ENTRY, 8) is None
    preface = b"TMILLKV\n\2\0\0\0\7\0\0\0" + KEY
    assert (
        decode_entry(KEY, preface + sha256(preface + b"payload").digest() + b"payload", 7) is None
    )
