"""`tokenmill serve --models FILE.yaml`."""

import codecs
import math
import signal

import httpx
import pytest

from tests.cli.test_serve import serving
from tests.support.processes import assert_all_end, descendants
from tests.support.small_models import write_folder
from tokenmill import EngineArgs
from tokenmill.cli.main import main

LIST = """\
# Ours
- &common
  model: org/chat
  served-model-name: [chat, größer]
  revision: 1.10
  max_model_len: 4k
  hf_overrides: {rope_theta: 5}
  trust_remote_code: true
  pinned: yes
- <<: *common
  served_model_name: other
- model: org/embed
  kv_cache_memory_bytes: 1MiB
  auto_truncate: true
  idle_timeout: 2.5
- org/rerank
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse(text, *flags):
        calls, path = [], tmp_path / "models.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setattr("tokenmill.server.process.run.run_pool", lambda *a: calls.append(a))
        main(["serve", *flags, "--port=0", "--models", str(path)])
        return calls[0][0]

    return parse


@pytest.mark.parametrize("saved", [LIST, codecs.BOM_UTF8 + LIST.replace("\n", "\r\n").encode()])
def test_each_model_gets_its_own_options_and_the_servers(parse, saved):
    flags = "--quantization=int8", "--reasoning-parser=none", "--max-body-bytes=99"
    first, chat, other, embed, rerank = parse(saved, "org/main", *flags)
    assert first.args == EngineArgs("org/main", quantization="int8")
    assert (first.pinned, first.is_default, first.options.reasoning_parser) == (True, True, "none")
    expected = EngineArgs(
        "org/chat", revision="1.10", max_model_len=4000, hf_overrides={"rope_theta": 5}
    )
    assert chat.args == other.args == expected
    assert [e.options.served_model_name for e in (chat, other)] == [("chat", "größer"), ("other",)]
    assert embed.args == EngineArgs("org/embed", kv_cache_memory_bytes=2**20)
    assert (embed.idle_timeout, embed.options.auto_truncate, embed.pinned) == (2.5, True, False)
    assert (rerank.args, rerank.idle_timeout) == (EngineArgs("org/rerank"), math.inf)
    assert (rerank.options.reasoning_parser, rerank.options.max_body_bytes) == (None, 99)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold a list of models"),
        ("models:\n- a", "must hold a list of models"),
        ("- a\n- dtype: half", "line 2: this item has no `model`"),
        ("- a\n-\n", "line 2: this item has no `model`"),
        ("- [a]", "line 1: an item must be"),
        ("- model: a\n  port: 1", "line 2: port belongs to the whole server"),
        ("- model: a\n  max_modle_len: 1", "line 2: max_modle_len"),
        ("- model: a\n  model: b", "line 2: model is set twice"),
        ("- model: a\n  dtype: wide", "line 2: dtype"),
        ("- model: a\n  max_num_seqs: 0", "line 1: max_num_seqs must be from 1"),
        ("- model: a\n  idle_timeout: 5m", "line 2: idle_timeout"),
        ("- model: a\n  idle_timeout: -1", "idle_timeout must be 0 or more"),
        ("- {model: a, pinned: true, idle_timeout: 1}", "a pinned model is never unloaded"),
        ("- {model: a, <<: 1}", "`<<` must name a mapping"),
    ],
)
def test_a_mistake_is_named_with_its_line(parse, capsys, text, message):
    with pytest.raises(SystemExit):
        parse(text)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--dtype=half", "--served-model-name=a"])
def test_the_flags_of_one_model_need_that_model(parse, capsys, flag):
    with pytest.raises(SystemExit):
        parse("- a", flag)
    assert "would apply only to MODEL" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_serves_its_model_and_the_list_until_a_signal(tmp_path):
    write_folder(model := tmp_path / "model")
    (path := tmp_path / "models.yaml").write_text(f"- model: {model}\n  served_model_name: b")
    with serving(str(model), "--served-model-name=a", f"--models={path}") as server:
        for given, name in ((None, "a"), ("b", "b")):
            body = {"model": given, "prompt": "a", "max_tokens": 1}
            assert (
                httpx.post(f"{server.url}/completions", json=body, timeout=60).json()["model"]
                == name
            )
        workers = descendants(server.process.pid)
        server.process.send_signal(signal.SIGTERM)
        assert server.exit_status() == 0
    assert len(workers) == 2
    assert "Traceback" not in server.log
    assert_all_end(workers)
