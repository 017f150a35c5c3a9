"""What the native backend refuses, and how it meets its group."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.op_suites import adapted, attention
from tests.support.ops import (
    Subject,
    make_adapter,
    make_batch,
    normal,
    projection,
    stored,
    tokens,
    weights,
)
from tokenmill.backends.ops import AttentionSpec
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.sections import AdapterLimits
from tokenmill.errors import ConfigError, EngineStoppedError

NATIVE = Subject()


def doubling(ops):
    return lambda batch, x: ops.add(ops.all_reduce(ops.add(x, x)), x)


def small_model():
    attend, _, caches = attention(AttentionSpec(1, 1, 2, scale=1.0), 1, group=1)

    def build(ops):
        words, places, types = (ops.embedding(stored(weights(rows, 6))) for rows in (10, 600, 2))
        head = ops.head(projection(weights(3, 2), module="head"))
        mix, layer = ops.linear(projection(weights(6, 6), module="mix")), attend(ops)

        def forward(batch, hidden):
            x = ops.add(words(batch.token_ids), places(batch.positions))
            x = layer(batch, mix(ops.add(x, types(batch.token_types)), batch.lora_slots))
            return head(ops.gather_rows(x, batch.logit_rows), batch.logit_slots)

        return forward

    return NATIVE.start(build, 0, caches, adapters=AdapterLimits(2, 4))


@pytest.mark.parametrize(
    ("field", "values", "complaint"),
    [
        ("token_ids", [0, 10], "token_ids"),
        ("token_ids", [-1, 0], "token_ids"),
        ("positions", [0, 2], "gap"),
        ("positions", [599, 600], "position"),
        ("positions", [639, 640], "position"),
        ("lora_slots", [2, 2], "slot"),
        ("token_types", [0, 2], "type"),
        ("logit_slots", [-2], "slot"),
        ("span_offsets", [0, 3], "cover"),
        ("span_tables", [4], "table"),
        ("logit_rows", [2], "row"),
        ("block_tables", [[[0]], [[160]]], "block"),
    ],
)
def test_an_index_out_of_range_is_refused(field, values, complaint):
    batch = make_batch((0, 0, 2), logit_rows=[1])
    getattr(batch, field)[:] = values
    with pytest.raises(ValueError, match=complaint):
        small_model().forward(batch)


def test_a_missing_group_of_tables_is_refused():
    with pytest.raises(ValueError, match="group of tables"):
        small_model().forward(replace(tokens(2), block_tables=tokens(2).block_tables[:1]))


@pytest.mark.parametrize("hidden", [None, normal(1, 5), normal(3, 4)])
def test_hidden_states_of_the_wrong_shape_are_refused(hidden):
    with pytest.raises(ValueError, match=r"lacks hidden_states|hidden_states must .* \(3, 5\)"):
        NATIVE.start(doubling, 5).forward(tokens(3), hidden)


def test_block_data_of_the_wrong_shape_is_refused():
    runner = small_model()
    with pytest.raises(ValueError, match="need data of shape"):
        runner.write_blocks([1, 2], runner.read_blocks([0]))


def test_an_adapter_too_large_for_its_slot_is_refused():
    build, parts = adapted("head", 8)
    with pytest.raises(ValueError, match="rank 17"):
        NATIVE.start(build, 8, adapters=AdapterLimits(1, 16)).load_adapter(
            0, make_adapter(17, *parts)
        )


@pytest.mark.parametrize("settings", [{"mode": 3}, {"cudagraph_capture_sizes": [1]}])
def test_compilation_is_refused_by_name(settings):
    with pytest.raises(ConfigError, match=f"compilation_config.{next(iter(settings))}"):
        NATIVE.start(doubling, 5, compilation=CompilationConfig(**settings))


def test_a_sum_over_the_group_happens_between_kernels():
    x, other = normal(3, 5), normal(3, 5, seed=1)

    def all_reduce(values):
        assert values.flags.c_contiguous
        values += other

    group = SimpleNamespace(size=2, all_reduce=all_reduce)
    off = CompilationConfig(mode=0, cudagraph_mode="NONE")
    runner = NATIVE.start(doubling, 5, group=group, compilation=off)
    np.testing.assert_array_equal(runner.forward(tokens(3), x), x + (x + x + other))


def test_a_failure_of_the_group_reaches_the_caller():
    def all_reduce(values):
        raise ConnectionError("a rank has gone")

    runner = NATIVE.start(doubling, 5, group=SimpleNamespace(size=2, all_reduce=all_reduce))
    with pytest.raises(ConnectionError, match="a rank has gone"):
        runner.forward(tokens(3), normal(3, 5))


def test_closing_frees_the_memory_without_a_collection():
    gc.disable()
    try:
        runner = small_model()
        recording = runner._recording
        ((_, output),) = recording.programs["text"].outputs
        held = [weakref.ref(x) for x in (recording.caches[0], output.memory, *recording.slots)]
        del recording, output
        runner.close()
        assert [ref() for ref in held] == [None] * 4
    finally:
        gc.enable()
    with pytest.raises(EngineStoppedError):
        runner.forward(tokens(1))
