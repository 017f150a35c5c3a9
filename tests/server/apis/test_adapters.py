import contextlib
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.adapters import llama_modules, write_adapter
from tests.support.models import TINY_LLAMA
from tests.support.server import HeldEngine, running_server, wait_until
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.server.options import ServerOptions

MODULES = llama_modules(TINY_LLAMA)
PROMPT = "The mill stood by the river, and its wheel turned all night. " * 3
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("a=b"), MODULES, seed=i, gain=2) for i in (0, 1)]


@pytest.fixture(scope="module")
def adapted(tiny_model, paths):
    described = json.dumps({"name": "org/law", "path": paths[1], "base_model_name": "org/base"})
    options = {"lora_modules": (f"sql={paths[0]}", described), "allow_runtime_lora_updating": True}
    with running_server(tiny_model, options, enable_lora=True) as running:
        yield running


def complete(server, model):
    return server.post("/v1/completions", model=model, prompt=PROMPT, temperature=0, logprobs=0)


def test_adapters_are_listed_as_models(adapted, paths):
    cards = adapted.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("tiny", None),
        ("sql", "tiny"),
        ("org/law", "org/base"),
    ]
    assert adapted.http.get("/v1/models/org/law").json()["root"] == paths[1]
    assert "'sql'" in adapted.refusal("/v1/completions", 404, model="x", prompt="a")["message"]


def test_a_gateway_can_read_which_adapters_are_in_use(adapted):
    def in_use():
        families = text_string_to_metric_families(adapted.http.get("/metrics").text)
        [[sample]] = [each.samples for each in families if each.name == "vllm:lora_requests_info"]
        assert sample.value > 1e9  # A time, by which a gateway picks the latest sample.
        assert sample.labels["max_lora"] == "8"
        return sample.labels["running_lora_adapters"], sample.labels["waiting_lora_adapters"]

    def send(model):
        body = {"model": model, "prompt": "a", "max_tokens": 2000, "ignore_eos": True}
        return contextlib.closing(adapted.send("/v1/completions", **body))

    assert in_use() == ("", "")
    with HeldEngine() as engine, send("sql"):
        engine.step_until(lambda: in_use() == ("sql", ""))
        with send("org/law"):
            engine.step_until(lambda: in_use() == ("sql", "org/law"))
    wait_until(lambda: in_use() == ("", ""))


def test_every_route_runs_the_adapter_that_it_names(adapted, tiny_model, paths):
    chosen = {"tiny": None, "sql": LoRARequest("a", 1, paths[0])}
    with LLM(tiny_model, enable_lora=True, num_threads=1) as llm:
        params = SamplingParams(temperature=0)
        chats = llm.chat([MESSAGES] * 2, params, lora_request=list(chosen.values()))
    assert chats[0].outputs[0].text != chats[1].outputs[0].text
    for model, chat in zip(chosen, chats, strict=True):
        body = {"model": model, "temperature": 0}
        replies = [
            adapted.post("/v1/completions", prompt=chat.prompt_token_ids, **body),
            adapted.post("/v1/chat/completions", messages=MESSAGES, max_tokens=16, **body),
            adapted.post("/v1/messages", messages=MESSAGES, max_tokens=16, **body),
            adapted.post("/v1/responses", input=MESSAGES, max_output_tokens=16, **body),
        ]
        assert [reply["model"] for reply in replies] == [model] * 4
        assert [
            replies[0]["choices"][0]["text"],
            replies[1]["choices"][0]["message"]["content"],
            replies[2]["content"][0]["text"],
            replies[3]["output"][0]["content"][0]["text"],
        ] == [chat.outputs[0].text] * 4
        events = adapted.events("/v1/chat/completions", messages=MESSAGES, max_tokens=2, **body)
        assert {event["model"] for event in events} == {model}


def test_another_adapter_under_a_used_name_hits_no_old_cache(adapted, tmp_path):
    def load(folder, seed):
        path = write_adapter(tmp_path / folder, MODULES, seed=seed)
        reply = adapted.http.post(
            "/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": path}
        )
        assert reply.status_code == 200, reply.text
        return complete(adapted, "x")

    replies = [load("a", 5), load("b", 6), load("b", 7), load("c", 5)]
    hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert hits == [False, False, False, True]
    assert replies[0]["choices"] == replies[3]["choices"] != replies[2]["choices"]
    assert len({reply["system_fingerprint"] for reply in replies}) == 3

    refusal = adapted.refusal("/v1/load_lora_adapter", lora_name="x", lora_path=str(tmp_path))
    assert refusal["param"] == "lora_path"
    assert complete(adapted, "x")["choices"] == replies[3]["choices"]
    assert adapted.http.post("/v1/unload_lora_adapter", json={"lora_name": "x"}).status_code == 200
    assert adapted.refusal("/v1/unload_lora_adapter", 404, lora_name="x")
    assert adapted.refusal("/v1/completions", 404, model="x", prompt="a")


def test_an_adapter_cannot_take_the_models_name(adapted, paths):
    error = adapted.refusal("/v1/load_lora_adapter", lora_name="tiny", lora_path=paths[0])
    assert error["param"] == "lora_name"


@pytest.mark.parametrize("verb", ["load", "unload"])
def test_the_routes_that_change_adapters_need_their_flag(server, paths, verb):
    assert server.refusal(f"/v1/{verb}_lora_adapter", 404, lora_name="a", lora_path=paths[0])


@pytest.mark.parametrize(
    "values",
    [
        ["a"],
        ["=b"],
        ["a="],
        ["a=b", "a=c"],
        ["{"],
        ['{"name": "a"}'],
        ['{"name":"a","path":"b","r":1}'],
    ],
)
def test_a_malformed_flag_is_refused_at_once(values):
    with pytest.raises(ConfigError, match="--lora-modules"):
        ServerOptions(lora_modules=tuple(values))


def test_an_unusable_adapter_stops_the_start(tiny_model, tmp_path):
    options = {"lora_modules": (f"a={write_adapter(tmp_path, MODULES, rank=32)}",)}
    with (
        pytest.raises(InvalidRequestError, match="max_lora_rank is 16"),
        running_server(tiny_model, options, enable_lora=True),
    ):
        pass
