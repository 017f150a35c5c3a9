import logging

import anthropic
import httpx
import openai
import pytest

from tests.support.server import running_server, wait_until

KEYS = "sk-first-secret", "sk-second-secret"
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def guarded(tiny_model):
    options = {"api_key": KEYS, "allowed_origins": (ORIGIN,), "enable_log_requests": True}
    with running_server(tiny_model, options) as server:
        yield server


@pytest.fixture(scope="module")
def stranger(guarded):
    with httpx.Client(base_url=guarded.url, timeout=120, trust_env=False) as http:
        yield http


def test_every_route_but_health_and_metrics_needs_the_key(guarded, stranger):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("post", "/docs"), ("get", "/absent"), ("post", "/health")]
    routes += [("get", "/healthy"), ("get", "/playgrounds"), ("options", "/v1/models")]
    passed = {route for route in routes if stranger.request(*route).status_code != 401}
    assert passed - {("get", "/")} == {("get", "/health"), ("get", "/load"), ("get", "/metrics")}
    assert 401 not in {
        stranger.get(path).status_code for path in ("/", "/docs", "/playground/a.js")
    }


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": f"Bearer {KEYS[0]}"}, 200),
        ({"authorization": f"bearer  {KEYS[1]}"}, 200),
        ({"x-api-key": KEYS[1], "authorization": "Bearer other"}, 200),
        ({"authorization": KEYS[0]}, 401),
        ({"authorization": f"Basic {KEYS[0]}"}, 401),
        ({"authorization": f"Bearer {KEYS[0][:-1]}"}, 401),
        ({"authorization": "Bearer"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": "clé".encode()}, 401),
    ],
)
def test_the_ways_to_bring_a_key(stranger, headers, status):
    assert stranger.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("key", [KEYS[0], "wrong"])
def test_the_official_clients(guarded, key):
    def count_tokens():
        with anthropic.Anthropic(base_url=guarded.url, api_key=key) as claude:
            messages = [{"role": "user", "content": "Hello"}]
            return claude.messages.count_tokens(model="tiny", messages=messages).input_tokens

    def complete():
        with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=key) as client:
            return client.completions.create(model="tiny", prompt="a", max_tokens=1).choices

    if key in KEYS:
        assert count_tokens()
        assert complete()
        return
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        count_tokens()
    with pytest.raises(openai.AuthenticationError, match="API key"):
        complete()


def test_a_page_of_an_allowed_origin_can_ask_first_and_read_a_refusal(stranger):
    asking = {"origin": ORIGIN, "access-control-request-method": "POST"}
    assert stranger.options("/v1/completions", headers=asking).status_code == 200
    refusal = stranger.post("/v1/completions", headers={"origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_no_key_is_logged(guarded, stranger, caplog):
    with caplog.at_level(logging.DEBUG, "tokenmill"):
        guarded.post("/tokenize", prompt="A logged\nprompt")
        stranger.get(f"/version?api_key={KEYS[0]}", headers={"x-api-key": "wrong-secret"})
        wait_until(lambda: "GET /version 401" in caplog.text)
    ours = "\n".join(r.getMessage() for r in caplog.records if not r.name.startswith("http"))
    assert '"A logged\\nprompt"' in ours
    assert "secret" not in ours
