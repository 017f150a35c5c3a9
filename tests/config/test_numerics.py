from tokenmill.config.numerics import Numerics


def key_of(instruction_set):
    numerics = Numerics(kernels=(f"{instruction_set} kernels, int8 weights (9 MiB)",))
    return numerics.cache_key("digest", stage=0, rank=0, block_bytes=4096)


def test_only_instruction_sets_with_the_same_bits_share_stored_entries():
    assert key_of("i8mm") == key_of("neon")
    assert len({key_of(name) for name in ("neon", "avx2", "avxvnni", "avx512", "portable")}) == 5
