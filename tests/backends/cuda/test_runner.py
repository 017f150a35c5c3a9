"""Steps on a small model: graphs, padding, pending ids, waiting and memory."""

import dataclasses
import weakref

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.backends.test_sampling import make_draws
from tests.support.cuda import exhaustive, write_model
from tests.support.fake_gpu import NoHostReads
from tests.support.ops import NUM_BLOCKS, error, make_batch
from tokenmill.backends.group import Alone
from tokenmill.backends.programs import TEXT
from tokenmill.backends.torch.cuda.kernels.penalties import demanding_penalties
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.runner import CapturedProgram, CudaRunner
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.sections import BackendConfig, Shard, StepLimits
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.models.registry import describe_model

LIMITS = StepLimits(max_num_seqs=4, max_num_batched_tokens=12, max_logit_rows=6, max_model_len=640)
STEPS = [
    [(0, 0, 10)],  # larger than any graph
    [(0, 10, 17)],
    [(1, 0, 3), (0, 17, 18), (2, 0, 1)],
    [(2, 1, 2), (1, 3, 4), (0, 18, 19)],
    [(1, 4, 6)],  # as many tokens as the graph for decoding has spans
    [(0, 19, 20)],
]


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return describe_model(open_checkpoint(write_model(tmp_path_factory.mktemp("model"))))


def load(spec, shard=None, *, sizes=(4, 8), graph_mode=None, dtype="float32", **options):
    graphs = CompilationConfig(cudagraph_capture_sizes=sizes, cudagraph_mode=graph_mode)
    compilation = CompilationConfig() if options.get("enforce_eager") else graphs
    config = BackendConfig(dtype, None, 1, compilation=compilation, **options)
    return CUDA.load(config, lambda ops: spec.build(ops, shard or Shard()), Alone())


def start(spec, shard=None, **options):
    return load(spec, shard, **options).start(LIMITS, NUM_BLOCKS)


def step(*spans, token_ids=None):
    ends = np.cumsum([end - start for _, start, end in spans])
    ids = [7 * position + table for table, *span in spans for position in range(*span)]
    batch = make_batch(*spans, token_ids=token_ids or ids, logit_rows=ends - 1)
    return dataclasses.replace(batch, block_tables=batch.block_tables[:1])


@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize(
    ("graph_mode", "replays"), [(None, 5), pytest.param("FULL_DECODE_ONLY", 2, marks=exhaustive)]
)
def test_graphs_agree_with_eager_steps_and_pad_into_no_block(spec, gpu, graph_mode, replays):
    runners = start(spec, graph_mode=graph_mode), start(spec, enforce_eager=True)
    blocks = range(NUM_BLOCKS)
    for runner in runners:
        runner.write_blocks(blocks, np.full_like(runner.read_blocks(blocks), 0xFF))
    for spans in STEPS:
        assert error(*(runner.forward(step(*spans)) for runner in runners)) < 1e-5
    padded, exact = (runner.read_blocks(blocks).view(np.float32) for runner in runners)
    np.testing.assert_allclose(padded, exact, atol=1e-4)  # with NaN in the same places
    assert gpu is None or gpu.pool.replays == replays


@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize("options", [{}, pytest.param({"enforce_eager": True}, marks=exhaustive)])
def test_a_step_takes_the_tokens_of_one_that_is_still_unread(spec, options):
    runner, draws = start(spec, **options), make_draws(2, num_top=0)
    first = runner.run(step((0, 0, 2), (1, 0, 3)), draws)
    second = runner.run(step((1, 3, 4), (0, 2, 3), token_ids=[~1, ~0]), draws)
    a, b = first().token_ids.tolist()
    third = runner.run(step((1, 3, 4), (0, 2, 3), token_ids=[b, a]), draws)
    assert a != b
    assert second().logprobs.tolist() == third().logprobs.tolist()


@exhaustive
@pytest.mark.usefixtures("no_warm_up")
def test_two_stages_give_the_bits_of_one(spec):
    whole, first, last = (
        start(spec, shard, dtype="float16", sizes=(4,))
        for shard in (Shard(), Shard(0, 2), Shard(1, 2))
    )
    batch = step((0, 0, 2), (1, 0, 1))
    hidden = first.forward(batch)
    assert len(hidden) == 3
    assert last.forward(batch, hidden).tobytes() == whole.forward(batch).tobytes()


def demanding(rows):
    masks = np.full((rows, 10), 0x55555555, np.uint32)
    return make_draws(rows, top_k=5, top_p=0.9, num_top=13, edits=[(4, 1.5, 1.0)], masks=masks)


@pytest.mark.no_gpu
def test_serving_waits_for_nothing_and_needs_no_new_kernel(spec, gpu, monkeypatch):
    compiled = set()

    def variant(value, is_specialized):
        if isinstance(value, torch.Tensor):
            return value.dtype, is_specialized and value.data_ptr() % 16 == 0
        if isinstance(value, int) and is_specialized:
            return value == 1, value % 16 == 0
        return type(value)

    def note(kernel, *args, grid, **constants):
        free = kernel.kwargs["do_not_specialize"] or ()
        kinds = (
            variant(a, name not in free) for name, a in zip(kernel.arg_names, args, strict=False)
        )
        compiled.add((kernel.fn, *kinds, *constants.items()))

    # Which kernels a step launches does not depend on what they compute.
    monkeypatch.setattr(InterpretedFunction, "run", note)
    runner = start(spec)
    at_start, unread = set(compiled), []
    batches = [step(*spans) for spans in STEPS] + [step((0, 20, 21), token_ids=[~0])]
    for batch in batches:
        with NoHostReads(gpu):
            before = len(gpu.copies)
            unread.append(runner.run(batch, demanding(len(batch.logit_rows))))
        assert len(gpu.copies) == before + 2
        assert len(unread) == 1 or gpu.num_finished <= before - 2
        if len(unread) == 2:
            unread.pop(0)()
    runner.launch_forward(TEXT, batches[-1])(demanding(1), demanding_penalties())
    assert compiled == at_start


@pytest.mark.no_gpu
def test_the_cache_leaves_room_for_the_counts_of_penalties(spec, monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    backend = load(spec, enforce_eager=True)
    few, more = (backend.spare_memory(dataclasses.replace(LIMITS, max_num_seqs=n)) for n in (4, 7))
    assert few - more == 3 * 4 * spec.vocab_size


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_pytorch_sees_no_wait_in_a_step(spec, enforce_eager):
    runner = start(spec, dtype="bfloat16", enforce_eager=enforce_eager)
    for batch in [*(step(*spans) for spans in STEPS), step((0, 20, 21), token_ids=[~0])]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            read = runner.run(batch, demanding(len(batch.logit_rows)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert (read().token_ids % 2 == 0).all()


@pytest.mark.no_gpu
@pytest.mark.usefixtures("no_warm_up")
def test_the_cache_gets_what_the_weights_and_the_peak_leave_of_the_share(spec, gpu):
    def spare(share, others=0, **options):
        gpu.free = gpu.total - others
        backend = load(spec, memory_utilization=share, **options)
        gpu.free -= 1 << 30  # the weights
        return backend.spare_memory(LIMITS) / 2**30

    gpu.step_bytes = 1 << 29
    assert spare(0.5, enforce_eager=True) == 4 - 1 - 0.5 - 0.25
    assert spare(0.5, others=2 << 30, enforce_eager=True) == 4 - 1 - 0.5 - 0.25
    assert spare(0.9, others=5 << 30, enforce_eager=True) == 3 - 1 - 0.5 - 0.25
    assert 1.7 < spare(0.5) < 4 - 1 - 2 * 0.5 - 0.25
    assert spare(0.1) == 0


@pytest.mark.no_gpu
def test_running_out_of_memory_names_the_options(spec, gpu, monkeypatch):
    def fail(work):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu, "peak", fail)
    with pytest.raises(ConfigError, match=r"while trying the largest step.*max_num_batched_tokens"):
        load(spec).spare_memory(LIMITS)


@pytest.mark.usefixtures("no_warm_up")
def test_closing_frees_the_cache_and_refuses_further_steps(spec):
    backend = load(spec, sizes=(1,))
    runner = backend.start(LIMITS, NUM_BLOCKS)
    pool = weakref.ref(backend.ops.cache.pools[0])
    runner.close()
    runner.close()
    assert pool() is None
    with pytest.raises(EngineStoppedError):
        runner.forward(step((0, 0, 1)))


def test_closing_frees_what_a_compiled_model_holds_in_cycles(spec):
    def forward(batch, hidden):
        return hidden

    forward.itself, watched = forward, weakref.ref(forward)
    runner = CudaRunner(
        CUDA.open(0), load(spec).ops, {"text": CapturedProgram(forward, None, None)}.copy
    )
    del forward
    runner.close()
    assert watched() is None


@pytest.mark.gpu
def test_graphs_outlive_those_of_an_earlier_engine(spec):
    earlier, later = (start(spec, dtype="bfloat16") for _ in range(2))
    batch = step((0, 0, 3))
    expected = earlier.forward(batch)
    earlier.close()
    assert later.forward(batch).tobytes() == expected.tobytes()
