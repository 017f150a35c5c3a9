import contextlib

import openai
import pytest

import tokenmill
from tests.support.server import HeldEngine, running_server, wait_until
from tests.support.tools import CHAT_TOOLS


def test_every_name_is_listed_and_replies_carry_the_first(client):
    assert [model.id for model in client.models.list()] == ["tiny", "org/alias"]
    assert client.models.retrieve("org/alias").max_model_len == 2048
    assert client.completions.create(model="org/alias", prompt="a", max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_version(server):
    assert server.http.get("/version").json() == {"version": tokenmill.__version__}


def test_ping_and_load(server):
    assert [server.http.request(verb, "/ping").status_code for verb in ("GET", "POST")] == [200] * 2
    wait_until(lambda: server.http.get("/load").json() == {"server_load": 0})
    with HeldEngine(), contextlib.closing(server.send("/v1/completions", prompt="a", n=3)):
        wait_until(lambda: server.http.get("/load").json() == {"server_load": 3})
    wait_until(lambda: server.http.get("/load").json() == {"server_load": 0})


def test_tokenizer_info_agrees_with_transformers(server, reference_tokenizer):
    info = server.http.get("/tokenizer_info").json()
    for name in ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template"):
        assert info[name] == getattr(reference_tokenizer, name)
    added = {int(id_): token["content"] for id_, token in info["added_tokens_decoder"].items()}
    assert added == {id_: str(t) for id_, t in reference_tokenizer.added_tokens_decoder.items()}


def test_tokenize_and_detokenize_agree_with_transformers(server, reference_tokenizer):
    text = "Grüße, 世界<|im_end|>"
    ids = reference_tokenizer.encode(text)
    assert server.post("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 2048,
        "tokens": ids,
        "token_strs": reference_tokenizer.convert_ids_to_tokens(ids),
    }
    assert server.post("/detokenize", tokens=ids) == {"prompt": text}
    assert server.post("/detokenize", tokens=[]) == {"prompt": ""}
    assert server.post("/tokenize", prompt=" a" * 3000)["count"] == 3000


def test_tokenize_gives_the_prompt_of_a_chat(server):
    body = {"messages": [{"role": "user", "content": "Hello"}], "tools": CHAT_TOOLS}
    chat = server.post("/v1/chat/completions", **body, max_tokens=0, return_token_ids=True)
    assert server.post("/tokenize", **body)["tokens"] == chat["prompt_token_ids"]


def test_only_allowed_origins_pass_a_preflight(server, tiny_model):
    def allowed(server, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization, content-type",
        }
        response = server.http.options("/v1/chat/completions", headers=headers)
        return response.headers.get("access-control-allow-origin") == origin

    assert not allowed(server, "http://localhost:3000")
    with running_server(tiny_model, {"allowed_origins": ("http://localhost:3000/",)}) as other:
        assert allowed(other, "http://localhost:3000")
        assert not allowed(other, "http://localhost:4000")
