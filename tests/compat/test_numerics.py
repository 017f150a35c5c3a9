"""The release's output bits, and the KV entries that it stored.

Beside the kernels, the bits depend on the C library's `sinf`, `cosf` and `logf`. They were recorded
with glibc on x86-64.
"""

import shutil

import pytest

from tests.compat.names import read_sections
from tests.compat.stored import FORMATS, KV_FORMATS, RELEASE, STORED_TOKENS, reply
from tokenmill.errors import ConfigError

REPLIES = read_sections((RELEASE / "replies.txt").read_text())
CHANGED_BITS = (
    "The output's bits differ from the release's. A deliberate change of bits must also change "
    "the numerics' revision, so that stored KV entries are computed again and not loaded."
)
MISSED = (
    "The release's entries have other keys now, so every user's stored cache would be lost. That "
    "is right only for a new version number, or a new revision of the numerics."
)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_the_avx2_kernels_give_the_released_bits(llama, weight_format, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CPU_ISA", "avx2")
    try:
        _, tokens = reply(llama, weight_format)
    except ConfigError as error:
        if "TOKENMILL_CPU_ISA" not in str(error):
            raise
        pytest.skip("this CPU has no AVX2")
    assert tokens == REPLIES[f"avx2 {weight_format}"], CHANGED_BITS


@pytest.mark.parametrize("weight_format", KV_FORMATS)
def test_kv_entries_that_the_release_stored_are_hits(llama, weight_format, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CPU_ISA", "portable")
    folder = shutil.copytree(RELEASE / "kv" / weight_format, tmp_path / "kv")
    num_cached, tokens = reply(llama, weight_format, folder)
    assert num_cached == STORED_TOKENS, MISSED
    assert tokens == REPLIES[f"portable {weight_format}"], CHANGED_BITS
