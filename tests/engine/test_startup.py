import logging

import pytest

from tokenmill import LLM, EngineArgs
from tokenmill.checkpoints import open_checkpoint
from tokenmill.engine.machine import Machine
from tokenmill.engine.startup import start_engine
from tokenmill.errors import ConfigError


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_model_len": 4096}, "max_model_len is 4096.*at most 2048"),
        ({"kv_cache_memory_bytes": 100}, "one block takes 4096"),
        ({"kv_cache_memory_bytes": 2**55}, "bytes of memory are available"),
        ({"backend": "torch", "quantization": "int8"}, "needs backend='cpu'"),
    ],
)
def test_an_impossible_option_is_named(tiny_model, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        LLM(tiny_model, **options)


def test_an_unknown_instruction_set_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"'mmx'.*portable"):
        LLM(tiny_model)


def test_the_cache_and_the_threads_follow_the_machine(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(Machine, "available_memory", lambda self: 200 * 4096)
    monkeypatch.setattr(Machine, "num_threads", lambda self: 3)
    with caplog.at_level(logging.INFO, "tokenmill"):
        engine = start_engine(EngineArgs(tiny_model), open_checkpoint(tiny_model))
    assert engine.stats().num_blocks == 100
    assert "3 threads" in caplog.text
    assert "up to 1601 tokens" in caplog.text
