"""The release's output bits, and the KV entries that it stored.

Beside the kernels, the bits depend on the C library's `sinf`, `cosf`, `logf` and `powf`. They were
recorded with glibc on x86-64.
"""

import hashlib
import json
import shutil

import pytest

from tests.compat.names import read_sections
from tests.compat.stored import FORMATS, KV_FORMATS, RELEASE, STORED_TOKENS, replies
from tests.support.families import CONFIGS

REPLIES = read_sections((RELEASE / "replies.txt").read_text())
CHANGED_BITS = (
    "The output's bits differ from the release's. A deliberate change of bits must also change "
    "REVISION in config/numerics.py, so that stored KV entries are computed again and not loaded."
)
MISSED = (
    "The release's entries have other keys now, so every user's stored cache would be lost. That "
    "is right only for a new version number, or a new REVISION in config/numerics.py."
)


INTEGER_CACHES = {"auto": "b99411929635", "auto+int8 cache": "cfbd3f151f40"}
"""Digests of the replies on AVX2 with the caches that the release did not have."""


@pytest.fixture(scope="module")
def now(llama, tmp_path_factory):
    """The replies of this source, by instruction set and format."""
    kv = shutil.copytree(RELEASE / "kv", tmp_path_factory.mktemp("stored") / "kv")
    jobs = [("avx2", f"{name}+float16 cache") for name in FORMATS]
    jobs += [("avx2", name) for name in ("half", *INTEGER_CACHES)]
    jobs += [("portable", name, kv / name) for name in KV_FORMATS]
    return {" ".join(job[:2]): reply for job, reply in zip(jobs, replies(llama, jobs), strict=True)}


def on_avx2(now, name):
    return now[f"avx2 {name}"] or pytest.skip("this CPU has no AVX2")


def digest(reply):
    return hashlib.sha256(json.dumps(reply).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", ["half", *(f"{name}+float16 cache" for name in FORMATS)])
def test_the_avx2_kernels_give_the_released_bits_with_a_float16_cache(now, name):
    _, tokens = on_avx2(now, name)
    assert tokens == REPLIES[f"avx2 {name.partition('+')[0]}"], CHANGED_BITS


def test_the_integer_caches_keep_their_bits(now):
    assert {name: digest(on_avx2(now, name)) for name in INTEGER_CACHES} == INTEGER_CACHES


@pytest.mark.parametrize("name", [f"portable {name}" for name in KV_FORMATS])
def test_kv_entries_that_the_release_stored_are_hits(now, name):
    num_cached, tokens = now[name]
    assert num_cached == STORED_TOKENS, MISSED
    assert tokens == REPLIES[name], CHANGED_BITS


def family_digests(folder):
    for case, config in CONFIGS.items():
        (folder / case).mkdir()
        (folder / case / "config.json").write_text(json.dumps(config))
    found = replies(None, [(folder / case, "portable", "dummy") for case in CONFIGS])
    return dict(zip(CONFIGS, map(digest, found), strict=True))


def test_every_family_keeps_its_bits(tmp_path):
    """A new family adds its line. Those that 2f71b65 has were recorded with it."""
    pinned = dict(map(str.split, (RELEASE.parent / "families.txt").read_text().splitlines()))
    assert family_digests(tmp_path) == pinned, CHANGED_BITS
