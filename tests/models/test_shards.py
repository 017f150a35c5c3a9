"""Stages and ranks, simulated in one process, against the whole model."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoModel

from tests.support.families import CONFIGS, ENCODER_CONFIGS, PROMPT, random_network, save
from tests.support.packing import METHODS, write_quantized
from tests.support.small_models import write_json
from tokenmill.backends.batch import NONE, STATE_SOURCES, STATE_TARGETS, ForwardBatch
from tokenmill.backends.group import Alone
from tokenmill.backends.platforms import find_platform
from tokenmill.backends.programs import TEXT
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.checkpoint import MediaOptions
from tokenmill.config.sections import AdapterLimits, BackendConfig, Shard, StepLimits
from tokenmill.errors import ConfigError
from tokenmill.messages.adapter import Adapter, Delta
from tokenmill.models.caches import lay_out
from tokenmill.models.registry import describe_model

LENGTH, BLOCKS = 48, 3


class Threads:
    """A group whose ranks are threads."""

    name = ""

    def __init__(self, size):
        self.size, self._terms, self._meet = size, {}, threading.Barrier(size, timeout=60)

    def all_reduce(self, values):
        self._terms[threading.get_ident()] = values.copy()
        self._meet.wait()
        values[:] = sum(self._terms[key] for key in sorted(self._terms))
        self._meet.wait()


def run(spec, backend="cpu", stages=1, ranks=1, adapter=None, whole_experts=False):
    """The logits of every token of one prompt, or its pooled vector."""
    groups = len(spec.cache_rules.windows)
    rows = range(LENGTH) if spec.task == "generate" else [LENGTH - 1]
    slot = 0 if adapter else NONE
    arrays = PROMPT[:LENGTH], range(LENGTH), [0] * LENGTH, [slot] * LENGTH, [0, LENGTH], [0]
    arrays += np.arange(groups * BLOCKS).reshape(groups, 1, BLOCKS), rows, [slot] * len(rows)
    batch = ForwardBatch(*(np.array(array, np.int32) for array in arrays))
    if spec.cache_rules.is_recurrent:
        states = {STATE_SOURCES.name: [NONE], STATE_TARGETS.name: [NONE] * LENGTH}
        batch = ForwardBatch(**batch.arrays, **{k: np.int32(v) for k, v in states.items()})
    config = BackendConfig("auto", None, 1, adapters=AdapterLimits(int(bool(adapter)), 8))

    def start(shard, group):
        def build(ops):
            if backend == "torch":  # Its own collective needs a process for each rank.
                ops.all_reduce = lambda x: group.all_reduce(x.numpy()) or x
            return spec.build(ops, shard)

        loaded = find_platform("cpu", backend).load(config, build, group)
        limits = StepLimits(1, LENGTH, LENGTH, LENGTH, groups, num_state_slots=1)
        runner = loaded.start(limits, groups * BLOCKS)
        if adapter:
            runner.load_adapter(0, adapter)
        return runner

    def forward(runner, tensors):
        return runner.launch(TEXT, ForwardBatch(**batch.arrays, **tensors))().tensors

    passed = [{}] * ranks
    for stage in range(stages):
        group = Threads(ranks) if ranks > 1 else Alone()
        shards = [Shard(stage, stages, rank, ranks, whole_experts) for rank in range(ranks)]
        runners = [start(shard, group) for shard in shards]
        with ThreadPoolExecutor(ranks) as pool:
            passed = list(pool.map(forward, runners, passed))
        hidden = next(iter(passed[0].values()))
        for runner, tensors in zip(runners, passed, strict=True):
            assert np.array_equal(next(iter(tensors.values())), hidden)
            runner.close()
    return hidden


def describe(model, **options):
    text_only = MediaOptions(is_enabled=False)
    return describe_model(replace(open_checkpoint(str(model), **options), media=text_only))


@pytest.mark.parametrize(("backend", "limit"), [("cpu", 0.01), ("torch", 1e-5)])
@pytest.mark.parametrize("case", CONFIGS)
def test_stages_keep_the_bits_and_ranks_the_values(family, case, backend, limit):
    """With a 16-bit cache, another order of sums can tip a near tie between experts."""
    spec = describe(family(case)[1])
    whole = run(spec, backend)
    assert np.array_equal(run(spec, backend, stages=2), whole)
    # Where there are two KV heads, four ranks replicate them.
    for ranks in (3,) if case == "llama-odd" else (2, 4):
        spec.check_split(2, ranks)
        assert abs(run(spec, backend, stages=2, ranks=ranks) - whole).mean() < limit


@pytest.mark.parametrize(("backend", "limit"), [("cpu", 0.01), ("torch", 1e-5)])
@pytest.mark.parametrize("case", ["qwen2-moe", "glm4-moe", "gpt-oss"])
def test_ranks_may_hold_whole_experts(family, case, backend, limit):
    spec = describe(family(case)[1])
    split = run(spec, backend, stages=2, ranks=4, whole_experts=True)
    assert abs(split - run(spec, backend)).mean() < limit

    def experts(*shard):
        return [(t.name, t.shape) for t in spec.tensors(Shard(*shard)) if ".experts." in t.name]

    held = [tensor for rank in range(4) for tensor in experts(0, 1, rank, 4, True)]
    assert sorted(held) == sorted(experts())


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", ["bert", "mpnet", "modernbert-biases"])
def test_an_encoder_splits(tmp_path, case, backend):
    spec = describe(save(random_network(ENCODER_CONFIGS[case], AutoModel), tmp_path))
    whole = run(spec, backend)
    assert np.array_equal(run(spec, backend, stages=2), whole)
    assert abs(run(spec, backend, stages=2, ranks=2) - whole).mean() < 2e-3


@pytest.mark.parametrize("method", METHODS)
def test_quantized_weights_split(family, tmp_path, method):
    """Four ranks cut groups of 64 at 32 and at 96.

    Act-order weights are rounded again, which costs 0.0085. That is the same on any CPU, since
    this backend rounds no activations.
    """
    spec = describe(write_quantized(family("llama-biases")[1], tmp_path, method)[0])
    assert abs(run(spec, "torch", ranks=4) - run(spec, "torch")).mean() < 0.01


@pytest.mark.parametrize(
    "case",
    [
        "phi3",
        "gpt2",
        "llama-biases",
        "lfm2-biases",
        "cohere",
        "qwen3-next",
        "deepseek-v3",
        "nemotron-h-latent",
        "qwen2-moe",
        "minimax-m2",
    ],
)
def test_each_rank_takes_its_share_of_an_adapter(family, case):
    spec, rng = describe(family(case)[1]), np.random.default_rng(0)
    deltas = {
        module: Delta(
            *(rng.normal(0, 0.1, s).astype(np.float32) for s in ((4, columns), (rows, 4)))
        )
        for module, (rows, columns) in spec.linear_modules.items()
    }
    adapter = Adapter(b"", deltas)
    whole = run(spec, adapter=adapter)
    assert abs(whole - run(spec)).mean() > 0.1
    assert abs(run(spec, stages=2, ranks=4, adapter=adapter) - whole).mean() < 2e-3


def test_no_worker_holds_the_whole_model(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "mixtral"})
    spec = describe(tmp_path, load_format="dummy")
    whole = sum(tensor.nbytes for tensor in spec.tensors(Shard()))
    for stage, rank in np.ndindex(2, 4):
        share = sum(tensor.nbytes for tensor in spec.tensors(Shard(stage, 2, rank, 4)))
        assert 0.11 < share / whole < 0.14


@pytest.mark.parametrize(("case", "layers"), [("gemma3", 7), ("gemma4", 5), ("nemotron-h", 5)])
def test_every_stage_gets_a_layer(family, case, layers):
    """Gemma 4's shared keys and values pass through stages that do not read them."""
    spec = describe(family(case)[1])
    assert np.array_equal(run(spec, stages=layers), run(spec))


def test_a_size_that_does_not_divide_is_told_those_that_do(smol_model):
    spec = describe(smol_model)
    with pytest.raises(ConfigError, match=r"tensor_parallel_size is 2.*work are 1, 3, 9$"):
        spec.check_split(1, 2)
    with pytest.raises(ConfigError, match=r"pipeline_parallel_size is 31.*1 to 30$"):
        spec.check_split(31, 1)


@pytest.mark.parametrize(
    ("windows", "groups", "caches"),
    [
        ([None] * 30, (None,), 30),
        ([512] * 32, (512,), 32),
        ([8192] * 2 + [None], (None,), 3),
        ([512, None] * 13, (None, 512), 13),
        ([512, None] * 12 + [512], (None, 512), 13),
        (([512] * 5 + [None]) * 4 + [512] * 2, (None, *[512] * 6), 4),
    ],
)
def test_groups_share_caches(windows, groups, caches):
    found, places = lay_out(windows, 8192)
    assert found == groups
    assert len(set(places)) == len(windows)
    assert len({place.cache for place in places}) <= caches
    assert [found[place.group] or 8192 for place in places] == [w or 8192 for w in windows]
    # The first half of the layers, as a stage would take them.
    assert len({place.cache for place in places[: len(places) // 2]}) <= -(-caches // 2)
