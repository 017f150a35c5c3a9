"""The playground and the API's reference, as a reader uses them."""

import base64
import io
import json
import math
import re
import time

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.pool.test_pool import entry, pooled
from tests.support.browser import KEY, PHONE
from tests.support.server import HeldEngine, running_server, wait_until
from tests.support.small_models import write_folder
from tokenmill.engine.core import EngineCore

CHAT = "/v1/chat/completions"


def enter_key(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@pytest.fixture
def page(tab, keyed):
    tab.goto(keyed.url)
    enter_key(tab)
    expect(box(tab)).to_be_focused()
    expect(tab.get_by_label("Model")).to_have_value("tiny")
    return tab


def box(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).last


def sent_by(page, action):
    """The body that the page sent."""
    with page.expect_request(f"**{CHAT}") as sent:
        action()
    return sent.value.post_data_json


def send(page, text):
    box(page).fill(text)
    return sent_by(page, lambda: page.keyboard.press("Enter"))


def reply(page):
    expect(page.locator("#send")).to_have_text("Send")
    return page.get_by_role("article", name="Reply", exact=True).last


def chat(page, server, question, answer, **options):
    with server.saying(answer, **options):
        send(page, question)
        return reply(page)


def contents(body):
    return [message["content"] for message in body["messages"]]


def assert_fits(page, *selectors):
    for selector in selectors:
        assert page.eval_on_selector(selector, "node => node.scrollWidth") <= PHONE["width"]


def test_the_files_need_no_key_and_come_with_a_strict_policy(keyed):
    def get(path):
        return keyed.http.get(path, headers={"authorization": ""})

    page = get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    for path in re.findall(r'(?:src|href)="([^"]+)"', page.text):
        assert get(f"/{path}").status_code == 200
    assert "Vitaly Puzrin" in get("/playground/vendor/LICENSES.txt").text
    for name in ("absent.js", "..%2Fapp.py", "%2E%2E", "a%00.js", "", "vendor", "vendor/%2E%2E"):
        assert get(f"/playground/{name}").status_code == 404


def test_a_chat_follows_the_settings_and_shades_tokens_by_probability(page, keyed):
    page.get_by_label("Seed").fill(str(2**53 + 1))  # JavaScript would round it.
    box(page).fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Seed")).to_be_focused()
    expect(box(page)).to_have_value("Hello")

    settings = {"Temperature": "0.5", "Max tokens": "6", "Seed": "0", "System prompt": "Be brief"}
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    send(page, "Hello")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    body = {"messages": messages, "temperature": 0.5, "max_tokens": 6, "seed": 0, "logprobs": True}
    (expected,) = keyed.post(CHAT, **body)["choices"]
    scores = expected["logprobs"]["content"]
    expect(reply(page)).to_contain_text(re.compile("Cut at Max tokens.*6 tokens"))
    button(page, "Probabilities").click()
    assert page.locator(".token").all_text_contents() == [each["token"] for each in scores]
    shares = page.eval_on_selector_all(
        ".token", "all => all.map(token => parseInt(token.style.getPropertyValue('--share')))"
    )
    assert shares == [round(80 * (1 - math.exp(each["logprob"]))) for each in scores]

    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#alternatives mark")).to_contain_text(json.dumps(scores[1]["token"]))
    assert page.locator("#alternatives p > *").count() >= 5

    assert contents(send(page, "More"))[1:] == ["Hello", expected["message"]["content"], "More"]
    reply(page)
    button(page, "New chat").click()
    assert send(page, "Hello")["messages"] == messages


def test_a_token_that_is_part_of_a_character_shows_its_bytes(page, keyed):
    pieces = [keyed.llm.tokenizer.token_bytes(id_) for id_ in keyed.llm.tokenizer.encode("🦩")]
    assert len(pieces) > 1
    page.get_by_label("Token scores").select_option("Show at once")
    chat(page, keyed, "Hello", "a🦩").get_by_text("🦩").click()
    drawn = [text.rpartition(" ")[0] for text in page.locator("mark").all_text_contents()]
    assert drawn == [f"<{piece.hex(' ').upper()}>" for piece in pieces]
    assert "�" not in page.locator("#alternatives").text_content()


def test_markdown_and_code_are_rendered_and_copied(page, keyed):
    code = 'def f(x):\n    return "<b>&amp;" * x  # ' + "long " * 20
    text = (
        f"# Title\n\n3. **a** &amp; `b<c`\n4. [d](https://example.org/?q=1) setup.py\n\n"
        f"```python\n{code}\n```\n\n| x | y |\n|--:|---|\n| 1 | 2 |\n\n[e]\n\n[e]: http://e.example"
    )
    answer = chat(page, keyed, "Hello", text)
    expect(answer.get_by_role("heading")).to_have_text("Title")
    expect(answer.locator("ol[start='3'] > li")).to_have_text(["a & b<c", "d setup.py"])
    links = answer.get_by_role("link").evaluate_all("all => all.map(a => [a.href, a.rel])")
    assert links == [
        ["https://example.org/?q=1", "noreferrer"],
        ["http://e.example/", "noreferrer"],
    ]
    expect(answer.get_by_role("cell", name="1")).to_have_css("text-align", "right")
    assert answer.locator("pre").text_content() == code
    expect(answer.locator(".code-keyword")).to_have_text(["def", "return"])
    for name, copied in (("Copy the code", code), ("Copy the reply", text)):
        button(page, name).click()
        expect(button(page, name)).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == copied
    # As over plain HTTP from another machine.
    page.evaluate("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")
    button(page, "Copy the code").click()
    assert page.evaluate("board.readText()") == code
    page.set_viewport_size(PHONE)
    expect(page.locator("#send")).to_be_in_viewport()
    assert_fits(page, "html", "#log")


def test_a_reply_can_neither_run_script_nor_load_anything(page, keyed):
    markup = '<img src="/x" onerror="alert(1)"><script>alert(1)</script><b>&</b> 你好 ' + "w" * 90
    text = (
        f"{markup}\n\n![cat]({keyed.url}/cat.png) ![dot](data:image/png;base64,AA) "
        "[a](javascript:alert(1)) [b](JaVa&#83;cript:alert(1)) [c](/health) [d](blob:x)\n\n"
        "```__proto__\n<i>\n```\n\n```html\n<script>alert(1)</script>\n```"
    )
    urls = []
    page.route("**/*.png", lambda route: urls.append(route.request.url) or route.abort())
    page.set_viewport_size(PHONE)
    answer = chat(page, keyed, f"**a**\n\n  {markup[:60]}", text)
    assert page.locator(".user").text_content() == f"**a**\n\n  {markup[:60]}"
    assert answer.locator("p").first.text_content() == markup
    assert page.locator("#log :is(img, script, b, i, strong)").count() == 0
    expect(answer.get_by_role("link")).to_have_text(["Image: cat"])
    assert not urls
    assert_fits(page, "html", "#log")


def test_reasoning_is_folded(page, keyed):
    page.get_by_label("Thinking").select_option("On")
    answer = chat(page, keyed, "Hello", "Let me *see*</think>Four")
    expect(answer.get_by_text("Four")).to_be_visible()
    expect(answer.get_by_text("Let me see")).to_be_hidden()
    answer.get_by_text("Reasoning").press("Enter")
    expect(answer.get_by_text("Let me see")).to_be_visible()
    expect(page.locator("#announcement")).to_have_text("Four")


def test_retry_and_edit_keep_the_earlier_versions(page, keyed):
    texts = page.locator(".user, .assistant > .markdown")
    chat(page, keyed, "A", "one")
    chat(page, keyed, "B", "two")
    with keyed.saying("three"):
        assert contents(sent_by(page, button(page, "Retry").click)) == ["A", "one", "B"]
        reply(page)
    expect(texts).to_have_text(["A", "one", "B", "three"])
    for shown, text, key in (("A", "A draft", "Escape"), ("A draft", "C", "Enter")):
        page.get_by_role("button", name="Edit").first.click()
        expect(page.get_by_label("Edit your message")).to_have_value(shown)
        page.get_by_label("Edit your message").fill(text)
        with keyed.saying("four"):
            page.keyboard.press(key)
            reply(page)
    expect(texts).to_have_text(["C", "four"])
    button(page, "Previous version").click()
    expect(texts).to_have_text(["A", "one", "B", "three"])
    button(page, "Previous version").click()
    expect(button(page, "Previous version")).to_be_focused()
    assert contents(send(page, "D")) == ["A", "one", "B", "two", "D"]
    page.keyboard.press("Escape")


@pytest.mark.parametrize("ending", ["fails", "is stopped"])
def test_a_message_without_an_answer_stays_and_can_be_retried(page, keyed, ending):
    held = []
    page.route(f"**{CHAT}", lambda route: held.append(route), times=1)
    send(page, "First")
    box(page).fill("Typed meanwhile")
    page.keyboard.press("Enter")
    held[0].abort() if ending == "fails" else page.keyboard.press("Escape")
    expect(reply(page)).to_contain_text("No answer" if ending == "fails" else "Stopped")
    expect(page.locator(".user")).to_have_text("First")
    with keyed.saying("Now"):
        assert contents(sent_by(page, button(page, "Retry").click)) == ["First"]
        expect(reply(page).locator(".markdown")).to_have_text("Now")
    expect(button(page, "Next version")).to_have_count(0)
    expect(box(page)).to_have_value("Typed meanwhile")


@pytest.mark.parametrize("key", ["wrong", f"“{KEY}”"])
def test_a_wrong_key_is_told_beside_its_field(tab, keyed, key):
    tab.set_viewport_size(PHONE)
    tab.goto(keyed.url)
    enter_key(tab, key)
    field, problem = tab.get_by_label("API key"), tab.get_by_text("That key is wrong")
    expect(field).to_have_accessible_description(re.compile("^That key is wrong"))
    for part in (field, problem):
        expect(part).to_be_in_viewport(ratio=1)
    assert 0 < problem.bounding_box()["y"] - field.bounding_box()["y"] < 60
    enter_key(tab)
    expect(field).to_be_hidden()


def test_a_full_chat_says_so_and_what_to_do(page, keyed):
    answer = chat(page, keyed, "word " * 380, "more " * 40)
    expect(answer).to_contain_text(
        "This chat is full: the model holds 400 tokens. Start a new chat"
    )
    send(page, "Go on")
    expect(reply(page)).to_contain_text(re.compile("This chat is full.*400.*Start a new chat"))


def test_a_double_click_sends_once_and_the_plots_follow_the_reply(page, keyed, monkeypatch):
    step = EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda self: time.sleep(0.25) or step(self))
    expect(page.locator("#queue span")).to_have_text("0 running, 0 waiting")
    box(page).fill("word " * 200)
    with keyed.saying("more " * 180), keyed.recording() as prompts:
        page.locator("#send").dblclick(delay=50)
        expect(page.locator("#queue span")).to_have_text(re.compile("^1 running"))
    expect(page.locator("#throughput span")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#cache span")).not_to_have_text("0.0% in use")
    assert len(prompts) == 1
    button(page, "Stop").click()
    expect(reply(page)).to_contain_text(re.compile("more.*Stopped", re.DOTALL))
    wait_until(lambda: keyed.llm.num_unfinished == 0)
    expect(page.locator("#throughput path")).to_have_attribute("d", re.compile(r"^M[-\d.,eLHV]+$"))


@pytest.mark.slow
def test_on_a_touch_screen_enter_breaks_the_line_and_two_taps_send_once(browser, keyed):
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(keyed.url)
        enter_key(page)
        expect(box(page)).to_be_focused()
        height = box(page).bounding_box()["height"]
        page.keyboard.type("a\nb\nc")
        assert box(page).bounding_box()["height"] > 2 * height
        page.keyboard.insert_text("\nline" * 50)
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        with HeldEngine():
            page.evaluate("""async () => {
                for (const _ of [1, 2]) {
                    send.dispatchEvent(new PointerEvent("click", {pointerType: "touch"}));
                    await new Promise(setTimeout);
                }
            }""")
            wait_until(lambda: keyed.llm.num_unfinished == 1)
            expect(page.locator("#send")).to_have_text("Stop")
            assert box(page).bounding_box()["height"] == height
            button(page, "Settings").tap()
            expect(page.get_by_label("Temperature")).to_be_in_viewport()
            assert_fits(page, "html")
            page.close()


def test_the_picker_and_the_plots_follow_a_server_that_restarts(tab, tiny_model):
    picker, queue = tab.get_by_label("Model"), tab.locator("#queue span")
    with running_server(tiny_model, {"served_model_name": ("old",)}) as first:
        tab.goto(first.url)
        expect(picker).to_have_text("old · loaded")
        expect(queue).to_have_text("0 running, 0 waiting")
    expect(tab.get_by_role("status")).to_contain_text("not answering")
    expect(picker).to_have_text("old · offline")
    expect(queue).to_have_text("no data")
    port = int(first.url.rpartition(":")[2])
    with running_server(tiny_model, {"served_model_name": ("new",)}, port) as second:
        expect(picker).to_have_text("new · loaded")
        expect(queue).to_have_text("0 running, 0 waiting")
        expect(tab.get_by_role("status")).to_be_empty()
        expect(chat(tab, second, "Hello", "Back")).to_contain_text("Back")


def offer(page, *cards):
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))


@pytest.mark.slow
def test_the_picker_tells_each_models_state(tab, tmp_path):
    for name in ("good", "broken"):
        write_folder(tmp_path / name)
    (tmp_path / "broken" / "model.safetensors").write_bytes(b"damaged")
    good, broken = str(tmp_path / "good"), str(tmp_path / "broken")
    entries = entry(good, "embedder", runner="pooling"), entry(broken, "broken"), entry(good, "a")
    picker, options = tab.get_by_label("Model"), tab.get_by_label("Model").get_by_role("option")
    tab.route("**/metrics", lambda route: route.fulfill(status=403))  # As some proxies do.
    with pooled(*entries) as server:
        tab.goto(server.url)
        labels = ["embedder · not loaded · cannot chat", "broken · not loaded", "a · not loaded"]
        expect(options).to_have_text(labels)
        expect(options.first).to_be_disabled()
        expect(picker).to_have_value("broken")
        tab.get_by_label("Max tokens").fill("2")
        send(tab, "Hello")
        expect(reply(tab)).to_contain_text("not a safetensors file")
        expect(tab.get_by_role("status")).to_contain_text("broken failed to load")
        picker.select_option("a")
        assert sent_by(tab, button(tab, "Retry").click)["model"] == "a"
        expect(reply(tab)).to_contain_text("first after")
        expect(options).to_have_text([labels[0], "broken · failed to load", "a · loaded"])


def picture(size, kind="PNG", **options):
    Image.new("RGB", size, "teal").save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def give_file(page, how, name, data):
    script = """([how, name, bytes]) => {
        const given = new DataTransfer();
        given.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
        const options = {bubbles: true, clipboardData: given, dataTransfer: given};
        message.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, options));
    }"""
    page.evaluate(script, [how, name, list(data)])


def test_images_are_picked_pasted_and_dropped(page):
    offer(
        page,
        {"id": "blind", "input_modalities": ["text"]},
        {"id": "sees", "input_modalities": ["text", "image"]},
    )
    expect(page.get_by_label("Model")).to_have_value("blind")
    give_file(page, "paste", "a.png", small := picture((3, 2)))
    expect(page.locator("#problem")).to_have_text("blind takes no images.")
    expect(button(page, "Attach an image")).to_be_hidden()

    page.get_by_label("Model").select_option("sees")
    (turned := Image.Exif())[0x0112] = 6
    photo = picture((4096, 64), "JPEG", exif=turned)
    with page.expect_file_chooser() as chooser:
        button(page, "Attach an image").click()
    chooser.value.set_files({"name": "photo.jpg", "mimeType": "image/jpeg", "buffer": photo})
    give_file(page, "paste", "pasted.png", small)
    give_file(page, "drop", "unwanted.png", picture((1, 1)))
    give_file(page, "drop", "notes.png", b"Not an image")
    expect(page.locator("#problem")).to_contain_text("notes.png is not an image")
    button(page, "Remove unwanted.png").click()
    ((*images, text),) = contents(send(page, "What is this?"))
    assert text == {"type": "text", "text": "What is this?"}
    scaled, pasted = (base64.b64decode(i["image_url"]["url"].partition(",")[2]) for i in images)
    assert (Image.open(io.BytesIO(scaled)).size, pasted) == ((32, 2048), small)
    expect(page.locator(".user").get_by_alt_text("pasted.png")).to_have_js_property(
        "naturalWidth", 3
    )
    expect(page.locator("#attachments img")).to_have_count(0)


STORED = """async () => {
    const {loadChats} = await import("./playground/storage.js");
    return JSON.stringify([await loadChats(), {...localStorage}, {...sessionStorage}]);
}"""


def asks_before_leaving(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_chats_are_kept_in_the_browser_only_on_request(page, keyed):
    chats, keep = page.get_by_role("navigation"), page.get_by_label("Keep chats")
    assert not asks_before_leaving(page)
    chat(page, keyed, "Apples", "red")
    assert page.evaluate(STORED) == "[[],{},{}]"
    assert asks_before_leaving(page)
    keep.check()
    box(page).fill("Unsent")
    assert asks_before_leaving(page)
    box(page).clear()
    button(page, "Edit").click()
    assert asks_before_leaving(page)
    button(page, "Cancel").click()
    assert not asks_before_leaving(page)
    button(page, "New chat").click()
    chat(page, keyed, "Pears", "green")
    assert "green" in page.evaluate(STORED)
    assert KEY not in page.evaluate(STORED)

    page.get_by_label("Seed").fill("7")  # It still has the focus.
    page.reload()
    enter_key(page)
    expect(page.locator(".user, .markdown")).to_have_text(["Pears", "green"])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Pears").click()
    button(chats, "Apples").click()
    with keyed.saying("yes"):
        body = send(page, "Sure?")
        reply(page)
    assert (contents(body), body["seed"]) == (["Apples", "red", "Sure?"], 7)
    assert "Pears" not in page.evaluate(STORED)
    keep.uncheck()
    assert page.evaluate(STORED) == "[[],{},{}]"


def test_the_reference_is_readable_with_a_key_and_on_a_phone(tab, keyed):
    tab.set_viewport_size(PHONE)
    assert tab.goto(f"{keyed.url}/docs").status == 200
    route = "POST /v1/chat/completions"
    tab.get_by_role("navigation", name="Contents").get_by_role("link", name=route).click()
    expect(tab.get_by_role("heading", name=route)).to_be_in_viewport()
    section = tab.locator("section:has(h3:target)")
    expect(section.locator("pre").first).to_contain_text("Authorization: Bearer $KEY")
    section.get_by_text("Its reply as a stream").click()
    expect(section.get_by_text("chat.completion.chunk")).to_be_visible()
    described = section.locator("dt:has-text('min_p') + dd + dd")
    expect(described).to_contain_text("Drop the tokens")
    assert described.bounding_box()["width"] > 0.8 * PHONE["width"]
    assert_fits(tab, "html")
    section.get_by_role("link", name="ChatChunk").click()
    expect(tab.get_by_role("heading", name="ChatChunk")).to_be_in_viewport()
