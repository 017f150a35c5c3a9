"""Real CUDA graphs around compiled pieces of the reference ops, against eager ones."""

import pytest

from tokenmill.backends.torch.compilation.graphs import CudaGraphPool
from tokenmill.config.sections import Shard


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "shard"), [("granite-moe", Shard()), ("qwen2-window", Shard(stage=1, num_stages=3))]
)
def test_pieces_replay_what_eager_computes(tmp_path, case, shard):
    pytest.importorskip("gguf")
    from tests.support.compiled import ADAPTED, Pair, describe

    spec = describe(tmp_path / "model", case)
    config = {"mode": 3, "cudagraph_capture_sizes": [1, 4, 8], "cache_dir": tmp_path / "cache"}
    for _ in ("compiled", "loaded"):
        pool = CudaGraphPool()
        Pair(spec, graphs=pool, device="cuda", shard=shard, backend=ADAPTED, **config).check()
