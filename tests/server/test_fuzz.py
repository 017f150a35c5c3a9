"""Requests that schemathesis draws from our own OpenAPI document never get a 5xx."""

import collections
import itertools
import json

import hypothesis
import pytest

from tests.support.server import running_server
from tests.support.tools import CHAT_TOOLS

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
VALID = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "logprobs": 1, "echo": True},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2, "tools": CHAT_TOOLS},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def server(tiny_model):
    options = {"max_model_len": 256, "override_generation_config": {"max_new_tokens": 2}}
    with running_server(tiny_model, **options) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "mode"),
    # Any string is a well-formed model name, so that route has no negative cases.
    [*itertools.product(VALID, ["positive", "negative"]), ("/v1/models/{model}", "positive")],
)
def test_no_request_is_a_server_error(server, caplog, path, mode):
    import schemathesis

    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operation = schema[path]["POST" if path in VALID else "GET"]
    statuses = collections.Counter()

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=100,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
    def run(case):
        response = case.call(timeout=120)
        assert response.status_code < 500, response.text
        statuses[response.status_code] += 1
        # A drawn body seldom gets past its first refusal, so each field also goes into a valid one.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            data = json.dumps(VALID[path] | {name: value})
            response = server.http.post(
                path, content=data, headers={"content-type": "application/json"}
            )
            assert response.status_code < 500, data
            statuses[response.status_code] += 1

    run()
    print(path, mode, dict(statuses))
    assert statuses[200 if path in VALID else 404]
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
