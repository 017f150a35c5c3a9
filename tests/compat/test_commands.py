import json

import pytest

from tests.compat import commands
from tests.compat.checkpoint import write_checkpoint
from tests.compat.names import read_sections
from tests.compat.stored import RELEASE, batch_input

FLAGS = read_sections((RELEASE / "flags.txt").read_text())
SERVER = read_sections((RELEASE / "server.txt").read_text())


@pytest.fixture(scope="module")
def client(llama, tmp_path_factory):
    with commands.serving(llama, tmp_path_factory.mktemp("server")) as client:
        yield client


def test_released_commands_keep_their_flags_choices_and_defaults():
    faults = []
    for command, page in commands.help_pages(FLAGS).items():
        # An unknown command prints the page of the one above it.
        assert f"Usage: {command}" in page
        found = commands.flag_faults(FLAGS[command], commands.read_flags(page))
        faults += [f"{command}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)


def test_released_routes_answer(client):
    def status(route):
        method, path = route.split()
        return client.request(method, path, json={} if method == "POST" else None).status_code

    assert (status("POST /v1/nothing"), status("POST /health")) == (404, 405)
    # A route that exists refuses the empty body as a bad request.
    wanted = {route: 400 if route.startswith("POST") else 200 for route in SERVER["routes"]}
    assert {route: status(route) for route in wanted} == wanted


def test_released_metrics_keep_their_types_and_labels(client):
    now = [set(line.split()) for line in commands.read_metrics(client)]
    lost = [line for line in SERVER["metrics"] if not any(set(line.split()) <= n for n in now)]
    assert not lost


def test_a_batch_that_the_release_left_half_finished_is_resumed(tmp_path):
    left = (RELEASE / "batch-output.jsonl").read_bytes()
    finished = left[: left.rindex(b"\n") + 1]
    assert finished.count(b"\n") == 3
    assert finished != left
    write_checkpoint(tmp_path / "model")
    (tmp_path / "input.jsonl").write_text(batch_input())
    (tmp_path / "output.jsonl").write_bytes(left)

    commands.run_batch(tmp_path)

    # An answer holds the time at which it was made, so one that was run again would differ.
    output = (tmp_path / "output.jsonl").read_bytes()
    assert output.startswith(finished)
    added = [json.loads(line) for line in output.removeprefix(finished).splitlines()]
    assert [record["custom_id"] for record in added] == ["r4", "r5"]
    texts = [record["response"]["body"]["choices"][0]["text"] for record in added]
    assert texts == json.loads((RELEASE / "batch-rest.json").read_text())
