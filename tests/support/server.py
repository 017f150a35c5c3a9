"""A real server on loopback, in a thread of the test process so that tests can see its engine."""

import contextlib
import copy
import dataclasses
import http.client
import json
import socket
import threading
import time
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tokenmill import AsyncLLM
from tokenmill.engine.core import EngineCore
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.grammar.constraint import mask_of
from tokenmill.server.options import ServerOptions
from tokenmill.server.pool.single import SingleModel
from tokenmill.server.process.listener import claim_port, open_port
from tokenmill.server.process.run import HttpServer


@dataclasses.dataclass
class RunningServer:
    url: str
    llm: AsyncLLM
    http: httpx.Client
    listener: socket.socket

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The parsed events of a streamed reply."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        if "completions" in path:
            assert data.pop() == "[DONE]"
        return [json.loads(each) for each in data]

    def refusal(self, path, status=400, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def send(self, path, **body):
        """A connection whose request is on its way, and whose reply nobody reads yet."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        headers = {**self.http.headers, "content-type": "application/json"}
        connection.request("POST", path, json.dumps(body), headers)
        return connection

    def metrics(self):
        """The samples of `/metrics`, by name and by the value of any third label."""
        samples = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                detail = labels.get("le") or labels.get("finished_reason")
                name = name.removeprefix("vllm:")
                samples[(name, detail) if detail else name] = value
        return samples

    @contextlib.contextmanager
    def recording(self):
        """Yields a list, which gets the text of each prompt that runs."""
        prompts, original = [], self.llm.stream

        def stream(request):
            decode = self.llm.tokenizer.decode
            prompts.append(decode(request.prompt_token_ids, skip_special_tokens=False))
            return original(request)

        with mock.patch.object(self.llm, "stream", stream):
            yield prompts

    @contextlib.contextmanager
    def saying(self, text, *, by_character=False):
        """Make the model, whose weights are random, say `text` and stop."""
        pieces = text if by_character else [text]
        encode = self.llm.tokenizer.encode
        token_ids = [id_ for piece in pieces for id_ in encode(piece, add_special_tokens=False)]
        token_ids.append(self.llm.tokenizer.eos_token_id)
        original = self.llm.prepare_all

        def script(request):
            choices = [
                choice._replace(constraint=_Script(token_ids, self.llm.model_config.vocab_size))
                for choice in request.choices
            ]
            return dataclasses.replace(request, choices=choices)

        async def prepare_all(*args, **kwargs):
            return [script(request) for request in await original(*args, **kwargs)]

        self.llm.prepare_all = prepare_all
        try:
            yield
        finally:
            del self.llm.prepare_all


def scripted(tokenizer, text):
    """Within the block, every model says `text` and stops, in place of following any grammar."""
    token_ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

    def build(builder, *_):
        return _Script(token_ids, builder._vocab_size)

    return mock.patch.object(ConstraintBuilder, "build", build)


class _Script:
    def __init__(self, token_ids, vocab_size):
        self._token_ids, self._vocab_size, self._position = token_ids, vocab_size, 0

    def mask(self):
        return mask_of(self._token_ids[self._position :][:1] or [0], self._vocab_size)

    def advance(self, token_id):
        self._position += 1

    def fork(self):
        return copy.copy(self)


@contextlib.contextmanager
def running_server(model, options=None, port=0, kind=AsyncLLM, **engine_options):
    options = ServerOptions(**{"served_model_name": ("tiny",), **(options or {})})
    engine_options = {"kv_cache_memory_bytes": 2**26, "num_threads": 1, **engine_options}
    with (
        kind(model, **engine_options) as llm,
        serving(SingleModel(llm, options), options, llm, port) as running,
    ):
        yield running


@contextlib.contextmanager
def serving(models, options, llm=None, port=0):
    with claim_port("127.0.0.1", port) as listener:
        server = HttpServer(models, options)
        url = open_port(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        headers = {"authorization": f"Bearer {options.api_key[0]}"} if options.api_key else {}
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield RunningServer(url, llm, http, listener)
        finally:
            server.should_exit = True
            thread.join()


class HeldEngine:
    """Within its block, engines take a step only when the test says so."""

    def __init__(self):
        self.outputs = []
        """Of each step that has been taken."""
        self._allowed = 0

    def step_until(self, condition):
        while not condition():
            self._allowed += 1
            wait_until(lambda: len(self.outputs) >= self._allowed or condition())

    def __enter__(self):
        self._step = EngineCore.step

        def step(engine):
            wait_until(lambda: len(self.outputs) < self._allowed, seconds=600)
            self.outputs.append(outputs := self._step(engine))
            return outputs

        EngineCore.step = step
        return self

    def __exit__(self, *_):
        EngineCore.step = self._step
        self._allowed = float("inf")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
