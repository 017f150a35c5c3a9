import threading

import pytest

from tokenmill import LLM
from tokenmill.checkpoints import open_checkpoint
from tokenmill.engine.core import EngineCore
from tokenmill.frontend.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def text_assets(tiny_model):
    return open_checkpoint(tiny_model).text


@pytest.fixture(scope="session")
def tokenizer(text_assets):
    return Tokenizer(text_assets)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_model_len=128) as llm:
        yield llm


class Gate:
    """Lets the engine take only the steps that a test grants."""

    def __init__(self):
        self.steps = 0
        """Those that drew a token."""
        self.permits = threading.Semaphore(0)

    def open(self):
        self.permits.release(100_000)


@pytest.fixture
def gate(monkeypatch):
    gate, step = Gate(), EngineCore.step

    def gated(engine):
        stats = engine.stats()
        has_requests = stats.num_running or stats.num_waiting
        if has_requests:  # Else it tidies up after an earlier test.
            assert gate.permits.acquire(timeout=60)
        outputs = step(engine)
        if has_requests and engine._was_idle and not outputs:  # It only waited for a mask.
            gate.permits.release()
        gate.steps += bool(outputs)
        return outputs

    monkeypatch.setattr(EngineCore, "step", gated)
    yield gate
    gate.open()
