import pytest

from tokenmill import LLM
from tokenmill.checkpoints import open_checkpoint
from tokenmill.frontend.tokenizer import Tokenizer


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
