from benchmarks import random_gpt_oss
from tests.support.families import our_logprobs
from tests.support.small_models import write_folder
from tokenmill.checkpoints import open_checkpoint

SMALL = {"vocab_size": 320, "embedding_length": 64, "expert_feed_forward_length": 96}
SMALL |= {"expert_count": 5, "attention.head_count": 2, "attention.head_count_kv": 1}


def test_the_file_has_mxfp4_experts_and_runs_as_in_pytorch(tmp_path, monkeypatch):
    monkeypatch.setattr(random_gpt_oss, "SIZES", random_gpt_oss.SIZES | SMALL)
    write_folder(tmp_path / "tokenizer")
    random_gpt_oss.write(
        path := tmp_path / "m.gguf", layers=2, tokenizer=str(tmp_path / "tokenizer")
    )
    tensors = open_checkpoint(str(path)).tensors.values()
    experts = [tensor for tensor in tensors if tensor.coded]
    assert [tensor.coded.format.name for tensor in experts] == ["mxfp4"] * (2 * 5 * 3)
    assert 0.005 < experts[0].read().std() < 0.02
    native, reference = (our_logprobs(str(path), backend=name) for name in ("cpu", "torch"))
    assert abs(native - reference).max() < 0.01 < reference.std()
