"""The playground in headless Chromium, against a real server that has an API key."""

import json
import math
import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.server import running_server, wait_until
from tokenmill.engine.core import EngineCore

KEY = "open-sesame"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def keyed(tiny_model):
    with running_server(tiny_model, {"api_key": (KEY,)}) as server:
        yield server


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def page(tab, keyed):
    """With the key entered. Afterwards, nothing may have failed or left the server."""
    faults, urls = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda note: "Failed to load" in note.text or faults.append(note.text),
        "request": lambda request: urls.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    tab.goto(keyed.url)
    expect(tab.get_by_role("alert")).to_have_text("This server needs an API key.")
    expect(tab.get_by_label("API key")).to_be_focused()
    tab.keyboard.type(KEY)
    tab.get_by_label("Message").focus()
    expect(tab.get_by_label("Model")).to_have_value("tiny")
    yield tab
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert not faults
    assert all(url.startswith(keyed.url + "/") and KEY not in url for url in urls)


def send(page, text):
    """The body that the page sent."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def reply(page):
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".assistant .text").last


def test_the_files_need_no_key_and_come_with_a_strict_policy(keyed):
    page = keyed.http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    for path in re.findall(r'(?:src|href)="([^"]+)"', page.text):
        assert keyed.http.get(f"/{path}").status_code == 200
    for name in ("absent.js", "..%2Fapp.py", "%2E%2E", "a%00.js", ""):
        assert keyed.http.get(f"/playground/{name}").status_code == 404


def test_a_chat_follows_the_settings_and_shades_tokens_by_probability(page, keyed):
    settings = {"Temperature": "0.5", "Max tokens": "6", "Seed": "0", "System prompt": "Be brief"}
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    send(page, "Hello")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    body = {"messages": messages, "temperature": 0.5, "max_tokens": 6, "seed": 0, "logprobs": True}
    (expected,) = keyed.http.post(CHAT, json=body, headers={"x-api-key": KEY}).json()["choices"]
    scores = expected["logprobs"]["content"]
    assert reply(page).locator(".token").all_text_contents() == [each["token"] for each in scores]
    shares = page.eval_on_selector_all(
        ".token", "all => all.map(token => parseInt(token.style.getPropertyValue('--share')))"
    )
    assert shares == [round(80 * (1 - math.exp(each["logprob"]))) for each in scores]
    expect(page.locator(".assistant footer")).to_contain_text("6 tokens")

    for key in ("Shift+Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#alternatives .drawn")).to_contain_text(json.dumps(scores[1]["token"]))
    assert page.locator("#alternatives span").count() >= 5

    answer = {"role": "assistant", "content": expected["message"]["content"]}
    assert send(page, "More")["messages"][:-1] == [*messages, answer]
    reply(page)
    page.get_by_role("button", name="New chat").click()
    assert send(page, "Hello")["messages"] == messages


def test_text_stays_text_and_fits_a_narrow_screen(page, keyed):
    text = '<img src="x" onerror="alert(1)"><b>&amp;</b>\n\n  你好 😀 ' + "w" * 90
    page.set_viewport_size({"width": 340, "height": 640})
    with keyed.saying(text):
        send(page, text)
        assert reply(page).text_content() == page.locator(".user").text_content() == text
    assert page.locator("#log img, #log b").count() == 0
    for selector in ("html", "#log"):
        assert page.eval_on_selector(selector, "node => node.scrollWidth") <= 340
    expect(page.locator("#send")).to_be_in_viewport()
    page.set_viewport_size({"width": 1280, "height": 720})


def test_the_plots_follow_a_reply_and_escape_stops_it(page, keyed, monkeypatch):
    step = EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda self: time.sleep(0.1) or step(self))
    expect(page.locator("#queue span")).to_have_text("0 running, 0 waiting")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("")
    send(page, "word " * 300)
    expect(page.locator("#queue span")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#throughput span")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#cache span")).not_to_have_text("0.0% in use")
    page.keyboard.press("Escape")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    wait_until(lambda: keyed.llm.num_unfinished == 0)
    expect(page.locator("#throughput path")).to_have_attribute("d", re.compile(r"^M[-\d.,eLHV]+$"))


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    send(page, "word " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("2048")
    expect(page.get_by_label("Message")).to_have_value("word " * 3000)
    page.get_by_label("API key").fill("wrong")
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
    expect(page.locator("#log article")).to_have_count(0)
