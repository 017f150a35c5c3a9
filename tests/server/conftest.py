import anthropic
import openai
import pytest

from tests.support.server import running_server


@pytest.fixture(scope="session")
def server(tiny_model):
    with running_server(tiny_model, {"served_model_name": ("tiny", "org/alias")}) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def thinker(tiny_model):
    """A server whose chat template shows `<think>`, and opens it when asked to."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is true %}<think>{% endif %}"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    with running_server(tiny_model, chat_template=template) as running:
        yield running


@pytest.fixture(scope="session")
def reference_tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)
