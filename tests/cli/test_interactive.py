import io
import re

import pytest

from tests.support.server import running_server, scripted
from tokenmill.cli.main import main

GREEDY = ["--temperature", "0", "--max-tokens", "6"]


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, {"reasoning_parser": "qwen3"}) as running:
        yield running


@pytest.fixture(params=["server", "model"])
def target(request, server, tiny_model):
    return ["--url", server.url] if request.param == "server" else [tiny_model]


def test_complete_prints_the_text_and_the_rate(server, target, capsys):
    main(["complete", *target, *GREEDY, "-q", "Once upon"])
    expected = server.post("/v1/completions", prompt="Once upon", temperature=0, max_tokens=6)
    out, err = capsys.readouterr()
    assert out == expected["choices"][0]["text"] + "\n"
    assert re.search(r"\[6 tokens; first after [\d.]+ s(, then [\d.]+ tokens/s)?\]", err)


def test_chat_keeps_its_history(server, target, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffHello\r\n\nAnd then?\n"))
    main(["chat", *target, *GREEDY, "--system-prompt", "Be brief."])
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for text in ("Hello", "And then?"):
        messages.append({"role": "user", "content": text})
        reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=6)
        messages.append(reply["choices"][0]["message"])
        expected += messages[-1]["content"] + "\n"
    assert capsys.readouterr().out == expected


@pytest.fixture
def sent(monkeypatch):
    """The requests that `chat` makes of a server that answers "Yes"."""
    requests = []

    class Server:
        def __init__(self, *_):
            pass

        def reply(self, request, show):
            requests.append(request)
            show("Yes", False)

    monkeypatch.setattr("tokenmill.cli.remote.RemoteModel", Server)
    return requests


def contents(requests):
    return [[message["content"] for message in request.prompt] for request in requests]


def test_sampling_flags_reach_the_model(server, target, capsys):
    flags = ["--temperature", "9", "--top-p", "1e-6", "--max-tokens", "6", "--no-stats"]
    main(["complete", *target, *flags, "-q", "Once upon"])
    greedy = server.post("/v1/completions", prompt="Once upon", temperature=0, max_tokens=6)
    out, err = capsys.readouterr()
    assert out == greedy["choices"][0]["text"] + "\n"
    assert "[6 tokens" not in err


def test_commands_are_named_in_a_greeting_and_never_sent(sent, monkeypatch, capsys):
    terminal = io.StringIO("One\n/help\n/etc/hosts\n /clear \nTwo\n/exit\nThree\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    main(["chat", "--system-prompt", "S"])
    assert contents(sent) == [["S", "One"], ["S", "One", "Yes", "/etc/hosts"], ["S", "Two"]]
    assert len(re.findall("/clear.*/exit.*/help", capsys.readouterr().err)) == 2


@pytest.mark.parametrize("text", ["/exit", "--trust-remote-code"])
def test_a_quick_message_is_always_text(sent, text):
    main(["chat", "-q", text])
    assert contents(sent) == [[text]]


def test_standard_input_is_attached_only_when_asked(sent, monkeypatch, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("caf\u00e9\n", "utf-16", newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\r\nb\r\n")))
    main(["chat", "-q", "Summarise"])
    main(["chat", "--attach", "-", "--attach", str(notes), "-q", "Summarise"])
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    main(["chat", "--attach", str(notes)])
    assert contents(sent) == [
        ["Summarise"],
        ["a\nb\n\ncaf\u00e9\n\nSummarise"],
        ["caf\u00e9\n\nOne"],
        ["caf\u00e9\n\nOne", "Yes", "Two"],
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "cannot read"), (b"\n", "is empty"), (b"caf\xe9", "Unicode"), (b"PK\3\4", "zip")],
)
def test_a_bad_attachment_is_refused_before_anything_is_sent(sent, tmp_path, capsys, data, cause):
    if data:
        (tmp_path / "notes").write_bytes(data)
    with pytest.raises(SystemExit, match="1"):
        main(["chat", "--attach", str(tmp_path / "notes"), "-q", "Summarise"])
    assert cause in capsys.readouterr().err
    assert sent == []


def test_reasoning_stays_out_of_standard_output(server, capsys):
    with server.saying("<think>Hm.</think>Four."):
        main(["chat", "--url", f"{server.url}/v1/", "-q", "2 + 2?"])
    out, err = capsys.readouterr()
    assert out == "Four.\n"
    assert err.startswith("Hm.")


def test_a_local_model_keeps_reasoning_out_of_standard_output(server, tiny_model, capsys):
    template = "{# <think> #}{{ messages[0].content }}"
    with scripted(server.llm.tokenizer, "<think>Hm.</think>Four."):
        main(["chat", tiny_model, "--chat-template", template, "-q", "2 + 2?"])
    out, err = capsys.readouterr()
    assert out == "Four.\n"
    assert "Hm.[" in err


def test_a_refusal_ends_a_script_but_not_a_dialogue(server, target, capsys, monkeypatch):
    lines = " a" * 3000 + "\nHello\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    with pytest.raises(SystemExit, match="1"):
        main(["chat", *target, *GREEDY])
    assert "maximum context length" in capsys.readouterr().err

    terminal = io.StringIO(lines)
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    main(["chat", *target, *GREEDY])
    assert re.search(r"maximum context length.*\[6 tokens", capsys.readouterr().err, re.DOTALL)


def test_a_character_that_the_locale_lacks_is_replaced(server, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(data := io.BytesIO(), "ascii"))
    with server.saying("café"):
        main(["chat", "--url", server.url, "-q", "Hello"])
    assert data.getvalue() == b"caf?\n"
