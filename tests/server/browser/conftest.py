"""One headless Chromium for all of these tests, and a real server that has an API key."""

import pytest

from tests.support.browser import KEY, chromium
from tests.support.server import running_server

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is true %}<think>{% endif %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def keyed(tiny_model):
    options = {"chat_template": THINKING, "max_model_len": 400}
    with running_server(tiny_model, {"api_key": (KEY,)}, **options) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def shared_tab(browser):
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.set_default_timeout(60_000)
    return page


@pytest.fixture
def tab(shared_tab):
    """Afterwards, no script may have failed, and no request have left the page's own server."""
    faults, urls = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda note: "Failed to load" in note.text or faults.append(note.text),
        "request": lambda request: urls.append(request.url),
    }
    for name, listener in listeners.items():
        shared_tab.on(name, listener)
    shared_tab.set_viewport_size({"width": 1280, "height": 720})
    yield shared_tab
    for name, listener in listeners.items():
        shared_tab.remove_listener(name, listener)
    shared_tab.unroute_all(behavior="ignoreErrors")
    assert not faults
    origin = "/".join(shared_tab.url.split("/")[:3]) + "/"
    assert all(url.startswith((origin, "data:")) and KEY not in url for url in urls)
    shared_tab.goto("about:blank")
