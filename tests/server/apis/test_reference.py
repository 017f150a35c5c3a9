"""`/docs` and `/openapi.json`, with every optional route switched on."""

import html
import json
import re
import shlex
from importlib.resources import files

import jsonschema
import pytest
import yaml

from tests.support.server import running_server

EXAMPLES = yaml.safe_load(
    files("tokenmill.server.apis.reference").joinpath("examples.yaml").read_text()
)


@pytest.fixture(scope="module")
def full(tiny_model):
    options = {"served_model_name": ("MODEL",), "allow_runtime_lora_updating": True}
    options["allow_runtime_weight_updating"] = True
    with running_server(tiny_model, options, enable_lora=True) as server:
        yield server


@pytest.fixture(scope="module")
def document(full):
    return full.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def page(full):
    return full.http.get("/docs").text


def undescribed(node, path=()):
    if isinstance(node, dict):
        parameters = node.get("parameters") if "responses" in node else None
        fields = {each["name"]: each for each in parameters or ()} | node.get("properties", {})
        yield from ((*path, name) for name, field in fields.items() if not field.get("description"))
        for key, child in node.items():
            yield from undescribed(child, (*path, key))


def test_every_field_and_parameter_is_described(document):
    """Give a new one a docstring, below it."""
    assert list(undescribed({"properties": {"a": {}}})) == [("a",)]
    assert list(undescribed(document)) == []
    delta = document["components"]["schemas"]["MessageDelta"]["properties"]
    assert delta["content"]["description"] == "The next piece of the answer."
    forms = document["components"]["schemas"]["StructuredOutputs"]["properties"]
    assert forms["json"]["description"] == "A JSON schema."


def test_the_page_has_every_route_and_no_outside_asset(document, page):
    assert all(f" {path}</h3>" in page for path in document["paths"])
    assert "<script" not in page
    links = set(re.findall(r'(?:href|src)="([^"]*)"', page)) - {"openapi.json", "./", "data:,"}
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert links <= {f"#{name}" for name in ids}
    operations = [op for methods in document["paths"].values() for op in methods.values()]
    assert all("422" not in operation["responses"] for operation in operations)


def test_every_body_has_a_valid_example_and_every_stream_one_too(document):
    posts = {path: each["post"] for path, each in document["paths"].items() if "post" in each}
    assert {path for path, post in posts.items() if "requestBody" in post} == EXAMPLES.keys()
    for path, example in EXAMPLES.items():
        (body,) = posts[path]["requestBody"]["content"].values()
        schema = body["schema"] | {"components": document["components"]}
        jsonschema.validate(example.get("request") or example["form"], schema)
        if "text/event-stream" in posts[path]["responses"]["200"].get("content", {}):
            assert "stream" in example


def shape(value):
    if isinstance(value, dict):
        return {key: each if key == "type" else shape(each) for key, each in value.items()}
    return [shape(each) for each in value[:1]] if isinstance(value, list) else type(value)


def shapes(stream):
    """Of the lines, each once."""
    lines = (line.removeprefix("data: ") for line in stream.strip().splitlines())
    found = (repr(shape(json.loads(line))) if line[:1] == "{" else line for line in lines)
    return list(dict.fromkeys(found))


@pytest.mark.parametrize("path", [path for path, each in EXAMPLES.items() if "reply" in each])
def test_the_shown_commands_give_replies_like_those_shown(full, page, path):
    commands = (shlex.split(html.unescape(text)) for text in re.findall("<pre>(curl[^<]*)", page))
    request = next(json.loads(words[-1]) for words in commands if words[1] == full.url + path)
    example = EXAMPLES[path]
    with full.saying("Nile"):
        assert shape(full.post(path, **request)) == shape(json.loads(example["reply"]))
        if "stream" in example:
            streamed = full.http.post(path, json=request | {"stream": True}).text
            assert shapes(streamed) == shapes(example["stream"])
